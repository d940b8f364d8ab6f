//! The options of an admission webhook, and the entry in a webhook configuration that they lead to.

use std::time::Duration;

use serde_json::{Value, json};

use super::{AnyAdmission, Operation, Sort};
use crate::{
    error::{Error, ErrorKind},
    object::{LabelSelector, is_dns_label},
    webhook::{WebhookService, endpoint::Endpoint},
};

/// The label in which the API server repeats each namespace's name.
const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

/// Each field holds what the `Admission` method of a similar name has set.
#[derive(Clone, Debug)]
pub(super) struct Options {
    pub(super) operations: Vec<Operation>,
    pub(super) sees_status: bool,
    pub(super) sees_finalizers: bool,
    pub(super) sees_system: bool,
    pub(super) namespace_selectors: Vec<String>,
    pub(super) object_selectors: Vec<String>,
    /// The name and the CEL expression of each condition.
    pub(super) match_conditions: Vec<(String, String)>,
    pub(super) ignores_failures: bool,
    pub(super) is_reinvoked: bool,
    pub(super) timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            operations: vec![Operation::Create, Operation::Update],
            sees_status: false,
            sees_finalizers: false,
            sees_system: false,
            namespace_selectors: Vec::new(),
            object_selectors: Vec::new(),
            match_conditions: Vec::new(),
            ignores_failures: false,
            is_reinvoked: false,
            timeout: Duration::from_secs(10),
        }
    }
}

impl AnyAdmission {
    /// Fails with [`ErrorKind::Config`] if the API server would refuse the webhook's options.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let refuse = |cause: &str, remedy: &str| {
            let webhook = format!("{:?}", self.name);
            let error = Error::cannot(ErrorKind::Config, "register webhook", webhook, cause);
            Err(error.remedy(remedy))
        };
        let options = &self.options;
        if !is_dns_label(&self.name) {
            let remedy = "use up to 63 lower-case letters, digits and inner hyphens";
            return refuse("none can have that name", remedy);
        }
        if options.operations.is_empty() {
            return refuse("it would see no operation", "give one or more to `on`");
        }
        let timeout = options.timeout;
        if timeout.subsec_nanos() != 0 || !(1..=30).contains(&timeout.as_secs()) {
            let cause = format!("the API server cannot wait for {timeout:?}");
            return refuse(&cause, "give whole seconds from 1 to 30");
        }
        parse_all(&options.namespace_selectors)?;
        parse_all(&options.object_selectors)?;
        Ok(())
    }

    /// Returns the name under which the API server knows the webhook. That must have three parts.
    pub(crate) fn qualified_name(&self) -> String {
        let group = match self.kind.group() {
            "" => "core",
            group => group,
        };
        format!("{}.{}.{group}", self.name, self.kind.plural())
    }

    /// Returns `true` if the user has chosen namespaces or requests in a way that OLM cannot express.
    pub(crate) fn has_own_conditions(&self) -> bool {
        !self.options.namespace_selectors.is_empty() || !self.options.match_conditions.is_empty()
    }

    /// Returns `true` if the webhook could keep its own operator from starting, unless it is kept
    /// from seeing what that takes.
    pub(super) fn needs_exemptions(&self) -> bool {
        self.kind.is_built_in() && !self.options.sees_system
    }

    /// Returns `true` if only its exemptions keep the webhook from locking its operator out.
    pub(crate) fn could_lock_out(&self) -> bool {
        self.needs_exemptions() && !self.options.ignores_failures
    }

    /// Returns the webhook's entry in a configuration.
    ///
    /// `account` is the operator's ServiceAccount. `watched` holds the namespaces that the operator's
    /// settings name, if they name any.
    pub(crate) fn entry(
        &self,
        service: &WebhookService,
        account: &str,
        watched: &[&str],
    ) -> Result<Value, Error> {
        let options = &self.options;
        let mut entry = json!({
            "name": self.qualified_name(),
            "admissionReviewVersions": ["v1"],
            "clientConfig": service.client_config(&self.path()),
            "rules": [self.rule()],
            "matchPolicy": "Equivalent",
            "sideEffects": "NoneOnDryRun",
            "failurePolicy": if options.ignores_failures { "Ignore" } else { "Fail" },
            "timeoutSeconds": options.timeout.as_secs(),
        });
        if self.sort == Sort::Mutator && options.is_reinvoked {
            entry["reinvocationPolicy"] = "IfNeeded".into();
        }

        let mut namespaces = parse_all(&options.namespace_selectors)?.to_expressions();
        let on_name = |operator: &str, names: &[&str]| json!({"key": NAMESPACE_NAME, "operator": operator, "values": names});
        if !watched.is_empty() {
            namespaces.push(on_name("In", watched));
        }
        let mut conditions = options.match_conditions.clone();
        if self.needs_exemptions() {
            namespaces.push(on_name("NotIn", &["kube-system", &service.namespace]));
            if !self.kind.is_namespaced() {
                let expression = not_from_the_system(&service.namespace, account);
                conditions.push(("lapstrake.dev/not-from-the-system".into(), expression));
            }
        }
        let objects = parse_all(&options.object_selectors)?.to_expressions();
        for (field, terms) in [
            ("namespaceSelector", namespaces),
            ("objectSelector", objects),
        ] {
            if !terms.is_empty() {
                entry[field] = json!({"matchExpressions": terms});
            }
        }
        if !conditions.is_empty() {
            let as_json = |(name, expression)| json!({"name": name, "expression": expression});
            entry["matchConditions"] = conditions.into_iter().map(as_json).collect();
        }
        Ok(entry)
    }

    fn rule(&self) -> Value {
        let mut resources = vec![self.kind.plural().to_owned()];
        if self.options.sees_status {
            resources.push(format!("{}/status", self.kind.plural()));
        }
        let mut operations = Vec::new();
        for operation in Operation::ALL {
            if self.options.operations.contains(&operation) {
                operations.push(operation.word().to_uppercase());
            }
        }
        json!({
            "apiGroups": [self.kind.group()],
            "apiVersions": [self.kind.api_version().rsplit('/').next()],
            "resources": resources,
            "operations": operations,
        })
    }
}

pub(super) fn parse_all(selectors: &[String]) -> Result<LabelSelector, Error> {
    let mut all = LabelSelector::default();
    for selector in selectors {
        all = all.and(&selector.parse()?);
    }
    Ok(all)
}

/// Returns the CEL expression that is false for the requests of nodes, of Kubernetes' controllers
/// and of the operator. The two names are DNS labels, so they need no escaping.
fn not_from_the_system(namespace: &str, account: &str) -> String {
    format!(
        "!(request.userInfo.username.startsWith('system:node:') \
         || request.userInfo.username.startsWith('system:kube-') \
         || request.userInfo.username.startsWith('system:serviceaccount:kube-system:') \
         || request.userInfo.username == 'system:serviceaccount:{namespace}:{account}')"
    )
}
