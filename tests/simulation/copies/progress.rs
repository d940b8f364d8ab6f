//! Checks that the operator has done all that it has proof enough to do.

use serde_json::Value;

use super::{
    ADOPT, ORIGIN, OWNER_UID, STATE_OF_UID, annotation, controller, name, namespace,
    operator::{self, NODES},
    oracle::{Maker, Oracle, is_alive},
    resource_key, uid,
};
use crate::server::{State, is_terminating, place, place_of, text};

pub(super) fn check(state: &State, oracle: &Oracle) -> Result<(), String> {
    for primary in state.all("foos") {
        let check = Check {
            state,
            oracle,
            primary,
        };
        check
            .all()
            .map_err(|lack| format!("{lack}, for {primary}"))?;
    }
    Ok(())
}

struct Check<'a> {
    state: &'a State,
    oracle: &'a Oracle,
    primary: &'a Value,
}

impl Check<'_> {
    fn all(&self) -> Result<(), String> {
        if is_terminating(self.primary) {
            return Err("the deletion does not end".into());
        }
        let mut must_be_ready = self.resource()?;
        for node in NODES {
            must_be_ready &= self.node(node)?;
        }
        let ready = &self.primary["status"]["conditions"][0];
        if ready["observedGeneration"] != self.primary["metadata"]["generation"] {
            return Err("the Ready condition is out of date".into());
        }
        if must_be_ready && ready["status"] != "True" {
            return Err("nothing is in the way, but Ready is not true".into());
        }
        Ok(())
    }

    fn value(&self) -> u8 {
        self.primary["spec"]["value"].as_u64().unwrap() as u8
    }

    fn is_confirmed(&self) -> bool {
        annotation(self.primary, ADOPT) == Some(uid(self.primary))
    }

    /// Checks a node's ConfigMaps. Returns `false` if the node may rightly be refused one of them.
    fn node(&self, node: &str) -> Result<bool, String> {
        let names = operator::names(name(self.primary), self.value(), node);
        let mut has_all = true;
        for name in &names {
            let place = place(namespace(self.primary), name);
            let child = self
                .state
                .find("configmaps", &place)
                .ok_or(format!("{place} is missing"))?;
            let has_value =
                node == "once" || text(&child["data"]["value"]).parse() == Ok(self.value());
            if !self.is_provably_ours(child) {
                has_all = false;
            } else if !has_value || !self.has_marks(child, node) {
                return Err(format!("{child} is not taken back"));
            }
        }
        for child in self.state.all("configmaps") {
            let is_unwanted =
                self.has_marks(child, node) && !names.iter().any(|asked| asked == name(child));
            if has_all && is_unwanted && self.oracle.lineages[uid(child)].is_written() {
                return Err(format!("{child} is not deleted"));
            }
        }
        Ok(has_all)
    }

    fn is_provably_ours(&self, child: &Value) -> bool {
        let lineage = &self.oracle.lineages[uid(child)];
        let has_origin = annotation(child, ORIGIN).is_some();
        if !controller(child).is_null() {
            return controller(child)["uid"] == uid(self.primary);
        }
        // The actor only ever removes fields, so it is no writer of an object that it did not make.
        lineage.maker == Maker::Operator
            || (has_origin && (lineage.home == place_of(child) || self.is_confirmed()))
    }

    fn has_marks(&self, child: &Value, node: &str) -> bool {
        let owner = match node {
            "note" => annotation(child, OWNER_UID),
            _ => controller(child)["uid"].as_str(),
        };
        owner == Some(uid(self.primary))
            && annotation(child, "lapstrake.dev/node") == Some(node)
            && !child["metadata"]["labels"].is_null()
    }

    /// Checks the external resource. Returns `false` if the primary may rightly be without it.
    fn resource(&self) -> Result<bool, String> {
        let is_in_place = |record: &&Value| {
            namespace(record) == namespace(self.primary)
                && name(record).starts_with(name(self.primary))
                && !name(record).ends_with("-copy")
                && resource_key(record).is_some()
        };
        let record = self.state.all("configmaps").find(is_in_place);
        let record = record.ok_or("the resource has no state object")?;
        let written_for = annotation(record, STATE_OF_UID);
        let is_usable = written_for == Some(uid(self.primary))
            || annotation(record, "lapstrake.dev/state-uid") == Some(uid(record))
            || (self.is_confirmed() && !written_for.is_some_and(|uid| is_alive(self.state, uid)));
        if !is_usable {
            return Ok(false);
        }
        if written_for != Some(uid(self.primary)) {
            return Err(format!("{record} is not taken back"));
        }
        // A person who confirms a restore wrongly can make two primaries fight over one resource.
        let users = &self.oracle.users[resource_key(record).unwrap()];
        if users
            .iter()
            .filter(|user| is_alive(self.state, user))
            .count()
            > 1
        {
            return Ok(false);
        }
        match self.oracle.resources.get(text(&record["data"]["id"])) {
            Some(resource) if resource.value == self.value() => Ok(true),
            _ => Err(format!(
                "the resource of {record} is missing or out of date"
            )),
        }
    }
}
