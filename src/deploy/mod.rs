//! What it takes to put an operator in a cluster, worked out from its controllers and their stacks.

mod check;
mod cli;
mod needs;
mod olm;
mod workload;

use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    error::{Error, ErrorKind},
    object::is_dns_label,
    operator::{Operator, Settings},
};
pub use check::Check;
pub use cli::Cli;
use needs::{Needs, Rules};

const RBAC: &str = "rbac.authorization.k8s.io";
/// A StatefulSet's name goes into a label of its pods, with a hash after it.
const STATEFUL_NAME_BYTES: usize = 52;

/// How an operator is to be installed, for [`Operator::manifests`]. Each field is a flag of [`Cli`]'s `manifests`.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct Install {
    /// The container image, whose entry point is this program
    #[arg(long)]
    pub image: String,
    /// The namespace that the operator runs in
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub own_namespace: String,
    /// The name of the workload and its account, if not the operator's
    #[arg(long)]
    pub name: Option<String>,
    /// How many replicas. More than one turns leader election on
    #[arg(long, value_name = "COUNT", default_value = "1")]
    pub replicas: u16,
    /// Make a StatefulSet of this many shards, each with its Lease
    #[arg(long, value_name = "COUNT")]
    pub shards: Option<u16>,
    /// Set this variable in the container; repeat it for more
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    pub env: Vec<(String, String)>,
    /// Make a ClusterServiceVersion of this version for OLM, in place of the rest
    #[arg(long, value_name = "VERSION")]
    pub olm: Option<String>,
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("write a name, `=` and a value")
}

impl Install {
    /// One replica of `image`, in the namespace `default`.
    pub fn new(image: impl Into<String>) -> Self {
        Self {
            image: image.into(),
            own_namespace: "default".into(),
            name: None,
            replicas: 1,
            shards: None,
            env: Vec::new(),
            olm: None,
        }
    }

    fn check(&self, name: &str, settings: &Settings) -> Result<(), Error> {
        let refuse = |cause: &str, remedy: &str| {
            Err(Error::cannot(ErrorKind::Config, "make", "manifests", cause).remedy(remedy))
        };
        let as_a_label = "use up to 63 lower-case letters, digits and inner hyphens";
        let is_variable = |name: &str| {
            !name.is_empty()
                && name
                    .bytes()
                    .all(|byte| byte.is_ascii_graphic() && byte != b'=')
        };
        match self {
            _ if !self.env.iter().all(|(name, _)| is_variable(name)) => refuse(
                "a variable has a name that none can have",
                "use printable ASCII, with no space",
            ),
            _ if self.image.is_empty() || self.image.trim() != self.image => refuse(
                &format!("no pod can have the image {:?}", self.image),
                "give one, with no space around it",
            ),
            _ if !is_dns_label(&self.own_namespace) => refuse(
                &format!("no namespace can be called {:?}", self.own_namespace),
                as_a_label,
            ),
            _ if !is_dns_label(name) => refuse(
                &format!("no container can be called {name:?}"),
                &format!("give --name, and {as_a_label}"),
            ),
            _ if settings.dry_run => refuse(
                "a dry run would end at once, again and again",
                "leave --dry-run out",
            ),
            _ if settings
                .admin_address
                .is_some_and(|address| address.port() == 0) =>
            {
                refuse(
                    "a probe cannot find port 0",
                    "give the admin server a fixed one",
                )
            }
            _ if settings.shard.is_some() => {
                refuse("--shard names just one", "give --shards with their number")
            }
            Self { replicas: 0, .. }
            | Self {
                shards: Some(0), ..
            } => refuse("with 0 pods nothing would run", "give 1 or more"),
            Self {
                shards: Some(_),
                replicas: 2..,
                ..
            } => refuse("each shard has one replica", "leave --replicas out"),
            Self {
                shards: Some(_),
                olm: Some(_),
                ..
            } => refuse("OLM runs only Deployments", "leave --shards out"),
            Self {
                shards: Some(_), ..
            } if name.len() > STATEFUL_NAME_BYTES => refuse(
                &format!("a StatefulSet called {name:?} could make no pod"),
                "give a --name of up to 52 characters",
            ),
            Self { olm: Some(_), .. } if settings.named_namespaces().is_some() => refuse(
                "under OLM the OperatorGroup chooses the namespaces",
                "leave --namespace out",
            ),
            _ => settings.check(),
        }
    }
}

/// What the manifests are made from.
struct ManifestInputs<'a> {
    operator: &'a Operator,
    install: &'a Install,
    name: &'a str,
    settings: Settings,
    needs: Needs,
}

impl Operator {
    /// The YAML of the CRDs that were given to [`crd`](Self::crd).
    pub fn crds(&self) -> Result<String, Error> {
        if self.crds.is_empty() {
            return Err(Error::cannot(
                ErrorKind::Config,
                "print the CRDs of",
                &self.name,
                "it has none",
            )
            .remedy("give each to `Operator::crd`"));
        }
        yaml(&self.crds)
    }

    /// The YAML that runs it with its present settings: CRDs, a ServiceAccount, the least rights that will do, and a
    /// Deployment or StatefulSet that meets the `restricted` pod security standard. It asks no cluster.
    ///
    /// The container is started as [`Cli`] expects: with `run`, and then the flags of [`Settings`].
    pub fn manifests(&self, install: &Install) -> Result<String, Error> {
        let name = install.name.as_deref().unwrap_or(&self.name);
        let mut settings = self.settings.clone();
        settings.leader_elect |= install.replicas > 1 || install.shards.is_some();
        install.check(name, &settings)?;
        let plan = ManifestInputs {
            operator: self,
            install,
            name,
            needs: Needs::of(self, &settings, install.shards)?,
            settings,
        };
        if let Some(version) = &install.olm {
            return yaml(&[plan.cluster_service_version(version)?]);
        }
        let home = &*install.own_namespace;
        let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata(name, name, Some(home))});
        let grants = plan
            .needs
            .rules(home)
            .into_iter()
            .flat_map(|(namespace, rules)| grant(name, home, namespace.as_deref(), &rules));
        let crds = self.crds.iter().map(|crd| json!(crd));
        yaml(&Vec::from_iter(
            crds.chain([account]).chain(grants).chain([plan.workload()]),
        ))
    }
}

fn metadata(name: &str, app: &str, namespace: Option<&str>) -> Value {
    let mut metadata = json!({"name": name, "labels": labels(app)});
    namespace
        .into_iter()
        .for_each(|namespace| metadata["namespace"] = namespace.into());
    metadata
}

fn labels(app: &str) -> Value {
    json!({"app.kubernetes.io/name": app})
}

/// A role and its binding, for the account `account` of the namespace `home`.
fn grant(account: &str, home: &str, namespace: Option<&str>, rules: &Rules) -> [Value; 2] {
    // With its namespace, so that it replaces neither another install's nor one of Kubernetes' own, such as `view`.
    let name = format!("{home}:{account}");
    let (kind, metadata) = (
        if namespace.is_some() {
            "Role"
        } else {
            "ClusterRole"
        },
        metadata(&name, account, namespace),
    );
    let version = format!("{RBAC}/v1");
    [
        json!({"apiVersion": version, "kind": kind, "metadata": metadata, "rules": rules.to_json()}),
        json!({
            "apiVersion": version, "kind": format!("{kind}Binding"), "metadata": metadata,
            "roleRef": {"apiGroup": RBAC, "kind": kind, "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": home}],
        }),
    ]
}

fn yaml(documents: &[impl Serialize]) -> Result<String, Error> {
    serde_saphyr::to_string_multiple(documents)
        .map_err(|error| Error::cannot(ErrorKind::Config, "write", "YAML", error))
}
