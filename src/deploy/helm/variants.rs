//! Makes one template out of the manifests for each combination of a chart's switches.
//!
//! Some values change more than one field. A second replica, for example, adds a flag, a strategy and
//! the rules for a Lease. The chart knows none of that by itself. The manifests are generated for each
//! case, and what differs among them becomes a conditional.

use super::{stand_ins::StandIns, template::Template};
use crate::{deploy::Install, error::Error, operator::Operator};

/// A fact about the values, or about a Role's namespace, that is true or false.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Switch {
    HasWatchList,
    HasSeveralReplicas,
    #[cfg(feature = "webhook")]
    UsesCertManager,
    IsOwnNamespace,
    IsWatchedNamespace,
}

impl Switch {
    /// Returns the switches among the values that apply to this installation of `operator`.
    #[cfg_attr(not(feature = "webhook"), expect(unused_variables))]
    pub(super) fn of_values(operator: &Operator, install: &Install) -> Vec<Self> {
        let mut switches = vec![Self::HasWatchList];
        if install.shards.is_none() {
            switches.push(Self::HasSeveralReplicas);
        }
        #[cfg(feature = "webhook")]
        if !operator.webhooks.is_empty() {
            switches.push(Self::UsesCertManager);
        }
        switches
    }

    fn condition(self) -> &'static str {
        match self {
            Self::HasWatchList => "$.Values.watchNamespaces",
            Self::HasSeveralReplicas => "gt (int $.Values.replicas) 1",
            #[cfg(feature = "webhook")]
            Self::UsesCertManager => "$.Values.webhooks.certManager",
            Self::IsOwnNamespace => "eq $namespace $.Release.Namespace",
            Self::IsWatchedNamespace => "has $namespace $.Values.watchNamespaces",
        }
    }
}

/// Calls `generate` with each set of `switches` that can be on, and merges the results.
pub(super) fn merge_over(
    switches: &[Switch],
    generate: &mut dyn FnMut(&[Switch]) -> Result<Template, Error>,
) -> Result<Template, Error> {
    let Some((switch, rest)) = switches.split_first() else {
        return generate(&[]);
    };
    let yes = merge_over(rest, &mut |on| generate(&[on, &[*switch]].concat()))?;
    let no = merge_over(rest, generate)?;
    Ok(Template::either(switch.condition(), yes, no))
}

/// An operator and its options, as they are for one set of switches.
pub(super) struct Variant {
    pub(super) operator: Operator,
    pub(super) install: Install,
}

impl Variant {
    /// Returns the variant in which the switches `on` are on. `namespace` is that of the Role which the
    /// switches are about, if they are about one.
    pub(super) fn new(
        operator: &Operator,
        install: &Install,
        stand_ins: &StandIns,
        namespace: &str,
        on: &[Switch],
    ) -> Self {
        let namespace_if = |switch, otherwise: &str| {
            String::from(if on.contains(&switch) {
                namespace
            } else {
                otherwise
            })
        };
        let mut operator = operator.clone();
        operator.settings.namespaces.clear();
        if on.contains(&Switch::HasWatchList) {
            let watched = namespace_if(Switch::IsWatchedNamespace, &stand_ins.watched);
            operator.settings.namespaces.push(watched);
        }
        let has_several = on.contains(&Switch::HasSeveralReplicas);
        let install = Install {
            own_namespace: namespace_if(Switch::IsOwnNamespace, &stand_ins.own),
            replicas: if has_several { 2 } else { 1 },
            env: Vec::new(),
            #[cfg(feature = "webhook")]
            cert_manager: on.contains(&Switch::UsesCertManager),
            ..install.clone()
        };
        Self { operator, install }
    }
}
