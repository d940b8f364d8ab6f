//! Defines and validates the options for generating an operator's manifests.

use clap::Args;

use crate::{
    error::{Error, ErrorKind},
    object::is_dns_label,
    operator::Settings,
};

/// The longest name that a StatefulSet can have and still create pods. Kubernetes puts the name and
/// a hash in a label of each pod, and the value of a label is limited to 63 bytes.
const MAX_STATEFUL_SET_NAME: usize = 52;

/// The remedy for a name that has to be a DNS label and is not.
pub(super) const USE_A_DNS_LABEL: &str =
    "use up to 63 lower-case letters, digits and inner hyphens";

/// The options of [`Operator::manifests`](crate::Operator::manifests), which say how the operator
/// is installed in a cluster.
///
/// Each field is also a flag of the `manifests` command of [`Cli`](crate::Cli).
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct Install {
    /// The container image, whose entry point must be this program.
    #[arg(long)]
    pub image: String,

    /// The namespace that the operator runs in.
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub own_namespace: String,

    /// The name of the workload and of its ServiceAccount. The default is the operator's name.
    #[arg(long)]
    pub name: Option<String>,

    /// The number of replicas. More than one turns leader election on, unless --balance is given.
    #[arg(long, value_name = "COUNT", default_value = "1")]
    pub replicas: u16,

    /// Generate a StatefulSet with this many shards, each of which has one pod and its own Lease.
    #[arg(long, value_name = "COUNT")]
    pub shards: Option<u16>,

    /// Set this environment variable in the container. Repeat the flag to set several.
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    pub env: Vec<(String, String)>,

    /// Generate a ClusterServiceVersion with this version for the Operator Lifecycle Manager,
    /// instead of the other manifests.
    #[arg(long, value_name = "VERSION")]
    pub olm: Option<String>,

    /// With --olm, an API group that an aggregated API server serves, so that OLM waits for no CRD
    /// of it. Repeat the flag to name several.
    #[arg(long = "aggregated-group", value_name = "GROUP", requires = "olm")]
    pub aggregated_groups: Vec<String>,

    /// Have cert-manager make the webhooks' certificate, instead of the operator itself.
    #[cfg(feature = "webhook")]
    #[arg(long)]
    pub cert_manager: bool,
}

impl Install {
    /// Returns the options for one replica of `image` in the namespace `default`.
    pub fn new(image: impl Into<String>) -> Self {
        Self {
            image: image.into(),
            own_namespace: "default".into(),
            name: None,
            replicas: 1,
            shards: None,
            env: Vec::new(),
            olm: None,
            aggregated_groups: Vec::new(),
            #[cfg(feature = "webhook")]
            cert_manager: false,
        }
    }

    /// Fails with [`ErrorKind::Config`] if Kubernetes would refuse the manifests of a workload
    /// called `name`, or if its pods could not work with `settings`.
    pub(super) fn check(&self, name: &str, settings: &Settings) -> Result<(), Error> {
        self.check_names(name)?;
        check_settings_suit_a_pod(settings)?;
        self.check_workload(name, settings)?;
        settings.check()
    }

    /// Checks the names of the variables, the image, the namespace and the workload.
    fn check_names(&self, name: &str) -> Result<(), Error> {
        if !self.env.iter().all(|(name, _)| is_variable_name(name)) {
            return Err(invalid(
                "a variable has a name that none can have",
                "use printable ASCII, with no space",
            ));
        }
        for (name, _) in &self.env {
            let setter = match name.as_str() {
                "OPERATOR_CONDITION_NAME" | "LAPSTRAKE_NAMESPACE" if self.olm.is_some() => "OLM",
                "SHARD" if self.shards.is_some() => "the index of the pod",
                _ => continue,
            };
            let cause = format!("{setter} would overwrite the variable {name}");
            return Err(invalid(&cause, "leave it out of --env"));
        }
        if self.image.is_empty() || self.image.trim() != self.image {
            let cause = format!("no pod can have the image {:?}", self.image);
            return Err(invalid(&cause, "give one, with no space around it"));
        }
        if !is_dns_label(&self.own_namespace) {
            let cause = format!("no namespace can be called {:?}", self.own_namespace);
            return Err(invalid(&cause, USE_A_DNS_LABEL));
        }
        if !is_dns_label(name) {
            let cause = format!("no container can be called {name:?}");
            let remedy = format!("give --name, and {USE_A_DNS_LABEL}");
            return Err(invalid(&cause, &remedy));
        }
        Ok(())
    }

    /// Checks that the options for replicas, shards and OLM can be combined.
    fn check_workload(&self, name: &str, settings: &Settings) -> Result<(), Error> {
        if self.replicas == 0 || self.shards == Some(0) {
            return Err(invalid("with 0 pods nothing would run", "give 1 or more"));
        }
        if self.shards.is_some() {
            if settings.balance {
                return Err(invalid(
                    "--balance and --shards divide the primaries in different ways",
                    "give --replicas in place of --shards",
                ));
            }
            if self.replicas > 1 {
                return Err(invalid(
                    "each shard has one replica",
                    "leave --replicas out",
                ));
            }
            if self.olm.is_some() {
                return Err(invalid("OLM runs only Deployments", "leave --shards out"));
            }
            if name.len() > MAX_STATEFUL_SET_NAME {
                let cause = format!("a StatefulSet called {name:?} could make no pod");
                return Err(invalid(&cause, "give a --name of up to 52 characters"));
            }
        }
        if self.olm.is_some() && settings.named_namespaces().is_some() {
            return Err(invalid(
                "under OLM the OperatorGroup chooses the namespaces",
                "leave --namespace out",
            ));
        }
        Ok(())
    }
}

/// Refuses settings that are valid for a single process, but not in the pod template of a workload.
fn check_settings_suit_a_pod(settings: &Settings) -> Result<(), Error> {
    if settings.dry_run {
        return Err(invalid(
            "a dry run would end at once, again and again",
            "leave --dry-run out",
        ));
    }
    let admin_port = settings.admin_address.map(|address| address.port());
    if admin_port == Some(0) {
        return Err(invalid(
            "a probe cannot find port 0",
            "give the admin server a fixed one",
        ));
    }
    if settings.shard.is_some() {
        return Err(invalid(
            "--shard names just one",
            "give --shards with their number",
        ));
    }
    Ok(())
}

/// Returns the error for options from which no working manifests can be generated.
pub(super) fn invalid(cause: &str, remedy: &str) -> Error {
    Error::cannot(ErrorKind::Config, "make", "manifests", cause).remedy(remedy)
}

/// Returns `true` if `name` can be the name of an environment variable in a container.
fn is_variable_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_graphic() && byte != b'=';
    !name.is_empty() && name.bytes().all(is_allowed)
}

/// Splits `NAME=VALUE` at the first `=`.
fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text
        .split_once('=')
        .ok_or("write a name, `=` and a value")?;
    Ok((name.into(), value.into()))
}
