//! Picks the next step of a rollout from the state of its members. It does no I/O.

/// One place in a StatefulSet, and the state of the pod in it.
#[derive(Clone, Debug)]
pub(super) struct Member {
    pub(super) name: String,
    pub(super) revision: Revision,
    pub(super) health: Health,
    /// Members with a lower rank are updated first.
    pub(super) rank: i64,
}

/// Which template a member's pod was made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Revision {
    Updated,
    Outdated,
    /// The pod does not exist, or is surplus and will be deleted by Kubernetes.
    None,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Health {
    Healthy,
    /// The member may be serving, or about to. The text completes a sentence about it.
    Unhealthy(String),
    /// The member is not serving, so evicting it disturbs nothing.
    Down(String),
    /// The user's check says that the member will not recover by itself.
    Failed(String),
    Terminating,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    Done,
    /// Evict the member at this index.
    Evict(usize),
    Wait(String),
    Fail(String),
}

/// Picks the next step. `members` are in the order of their ordinals.
pub(super) fn next_step(members: &[Member]) -> Step {
    let updated: Vec<&Member> = members
        .iter()
        .filter(|member| member.revision == Revision::Updated)
        .collect();
    let total = members
        .iter()
        .filter(|member| member.revision != Revision::None);
    let progress = format!("{} of {} pods are updated", updated.len(), total.count());
    let about = |member: &Member| Some(format!("{progress}; {}", member.trouble()?));

    // The new template is suspect for as long as a pod that was made from it is unhealthy.
    for member in &updated {
        if matches!(member.health, Health::Failed(_))
            && let Some(reason) = about(member)
        {
            return Step::Fail(reason);
        }
    }
    let terminating = members
        .iter()
        .filter(|member| member.health == Health::Terminating);
    if let Some(reason) = updated.iter().copied().chain(terminating).find_map(about) {
        return Step::Wait(reason);
    }

    let next = members
        .iter()
        .enumerate()
        .rev()
        .filter(|(_, member)| member.revision == Revision::Outdated)
        .min_by_key(|(_, member)| {
            let is_healthy = member.health == Health::Healthy;
            (!member.is_down(), member.rank, is_healthy)
        });
    if let Some((index, member)) = next
        && member.is_down()
    {
        return Step::Evict(index);
    }
    let next = next.map(|(index, _)| index);
    for (index, member) in members.iter().enumerate() {
        if Some(index) != next
            && let Some(reason) = about(member)
        {
            return Step::Wait(reason);
        }
    }
    next.map_or(Step::Done, Step::Evict)
}

impl Member {
    pub(super) fn is_down(&self) -> bool {
        matches!(self.health, Health::Down(_))
    }

    /// Returns a sentence on what is wrong with the member, or `None` if it is healthy.
    fn trouble(&self) -> Option<String> {
        let trouble = match &self.health {
            Health::Healthy => return None,
            Health::Unhealthy(text) | Health::Down(text) | Health::Failed(text) => text,
            Health::Terminating => "is terminating",
        };
        Some(format!("{} {trouble}", self.name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(ordinal: usize, revision: Revision, health: Health, rank: i64) -> Member {
        Member {
            name: format!("db-{ordinal}"),
            revision,
            health,
            rank,
        }
    }

    fn random_members(random: &mut fastrand::Rng) -> Vec<Member> {
        let mut members = Vec::new();
        for ordinal in 0..random.usize(0..6) {
            let (revision, health) = match (random.u8(0..12), random.bool()) {
                (0, _) => (Revision::None, Health::Unhealthy("is missing".into())),
                (state, is_updated) => {
                    let health = match state {
                        1 => Health::Unhealthy("is not ready".into()),
                        2 => Health::Down("is not running".into()),
                        3 => Health::Failed("is corrupt".into()),
                        4 => Health::Terminating,
                        _ => Health::Healthy,
                    };
                    let revision = if is_updated {
                        Revision::Updated
                    } else {
                        Revision::Outdated
                    };
                    (revision, health)
                }
            };
            members.push(member(ordinal, revision, health, random.i64(0..3)));
        }
        members
    }

    #[test]
    fn no_eviction_lowers_availability_by_more_than_one_or_spreads_a_bad_template() {
        let mut evictions = 0;
        for seed in 0..20_000 {
            let members = random_members(&mut fastrand::Rng::with_seed(seed));
            let step = next_step(&members);
            let is_finished = |member: &Member| {
                member.revision == Revision::Updated && member.health == Health::Healthy
            };
            assert_eq!(
                step == Step::Done,
                members.iter().all(is_finished),
                "{seed}"
            );
            let Step::Evict(index) = step else {
                continue;
            };
            evictions += 1;
            let evicted = &members[index];
            assert_eq!(evicted.revision, Revision::Outdated, "{seed}");
            for other in &members {
                assert_ne!(other.health, Health::Terminating, "{seed}");
                if other.revision == Revision::Updated {
                    assert_eq!(other.health, Health::Healthy, "{seed}");
                }
                if other.name != evicted.name && !evicted.is_down() {
                    assert_eq!(other.health, Health::Healthy, "{seed}");
                    let is_later =
                        other.revision == Revision::Updated || other.rank >= evicted.rank;
                    assert!(is_later, "{seed}");
                }
            }
        }
        assert!(evictions > 2_000, "{evictions}");
    }

    #[test]
    fn a_good_template_reaches_every_member_that_is_healthy_or_down() {
        for seed in 0..2_000 {
            let mut members = random_members(&mut fastrand::Rng::with_seed(seed));
            members.retain(|member| member.health == Health::Healthy || member.is_down());
            for member in &mut members {
                member.revision = Revision::Outdated;
            }
            for _ in 0..members.len() {
                let Step::Evict(index) = next_step(&members) else {
                    panic!("{seed}: {members:?}");
                };
                members[index].revision = Revision::Updated;
                members[index].health = Health::Healthy;
            }
            assert_eq!(next_step(&members), Step::Done, "{seed}");
        }
    }

    #[test]
    fn among_equals_an_unhealthy_member_goes_first_and_then_the_highest_ordinal() {
        let mut members: Vec<Member> = (0..3)
            .map(|ordinal| member(ordinal, Revision::Outdated, Health::Healthy, 0))
            .collect();
        assert_eq!(next_step(&members), Step::Evict(2));
        members[1].health = Health::Unhealthy("is behind".into());
        assert_eq!(next_step(&members), Step::Evict(1));
        members[1].rank = 1;
        let reason = "0 of 3 pods are updated; db-1 is behind";
        assert_eq!(next_step(&members), Step::Wait(reason.into()));
    }
}
