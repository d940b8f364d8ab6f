//! Provides a ready-made command line for an operator's binary.

use std::{
    future::ready,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    sync::Arc,
};

use clap::{Args, Parser, Subcommand};
use kube::{Client, client::Body};

use super::{Install, helm::write_chart};
use crate::{
    api::{client_for, impersonating, infer_config, read_kubeconfig},
    error::{Error, ErrorKind, Result, error_chain},
    object::{Key, is_dns_label, is_dns_subdomain},
    operator::{Operator, Settings},
    pass::DryRunState,
};

/// A command line for an operator, with the commands `run`, `manifests`, `crds` and `check`.
///
/// ```no_run
/// use lapstrake::{k8s_openapi::api::core::v1::ConfigMap, prelude::*};
///
/// fn operator(client: Client) -> Result<Operator> {
///     let controller = Controller::<ConfigMap>::new("mirror", client);
///     let pipeline = controller.build(ServiceBuilder::new(), no_handler)?;
///     Ok(pipeline.into_operator())
/// }
///
/// #[tokio::main]
/// async fn main() -> ExitCode {
///     Cli::parse().execute(operator).await
/// }
/// ```
///
/// If your program has flags of its own, add a `Cli` field to your parser, and mark that field with
/// `#[command(subcommand)]`.
#[derive(Parser, Debug)]
#[command(about = None, long_about = None)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

// The doc comments of these variants are the commands' `--help` text. The enum has no doc comment,
// because clap would use that as the description of the user's program.
#[derive(Subcommand, Debug)]
enum Command {
    /// Run the operator until SIGTERM or SIGINT.
    Run {
        #[command(flatten)]
        connection: Connection,
        #[command(flatten)]
        settings: Settings,
    },
    /// Print the YAML that installs the operator, for `kubectl apply -f -`. Any flags of `run` are
    /// passed on to the operator's container.
    Manifests {
        /// Write a Helm chart into this folder instead. The other flags give its default values.
        #[arg(long, value_name = "DIR", conflicts_with = "olm")]
        helm: Option<PathBuf>,
        #[command(flatten)]
        install: Install,
        #[command(flatten)]
        settings: Settings,
    },
    /// Print only the operator's CRDs.
    Crds {
        #[command(flatten)]
        service: ServiceFlags,
    },
    /// Ask the cluster which kinds and RBAC permissions the operator lacks to run with these flags,
    /// and fail if it lacks any.
    Check {
        /// Ask instead whether this release can replace the installed one: compare the CRDs, and try
        /// the live objects. Fail if anything would break, or could not be checked.
        #[arg(long)]
        upgrade: bool,
        #[command(flatten)]
        connection: Connection,
        #[command(flatten)]
        settings: Settings,
    },
}

// These flags choose the cluster to connect to, and the identity to use there.
#[derive(Args, Debug)]
struct Connection {
    /// Use this kubeconfig instead of KUBECONFIG, ~/.kube/config or the pod's service account.
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// Impersonate this service account, and use its namespace as the default. You need the RBAC
    /// permission to impersonate it.
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = parse_account)]
    account: Option<Key>,
}

// These flags of `manifests` decide which Service a CRD's conversion refers to.
#[derive(Args, Debug)]
struct ServiceFlags {
    /// The namespace that the operator runs in. A CRD with a conversion webhook refers to it.
    #[arg(long, value_name = "NAME", default_value = "default")]
    own_namespace: String,

    /// The name of the workload. The default is the operator's name.
    #[arg(long)]
    name: Option<String>,

    /// Have cert-manager inject the caBundle of each conversion webhook.
    #[cfg(feature = "webhook")]
    #[arg(long)]
    cert_manager: bool,

    #[cfg(feature = "webhook")]
    #[command(flatten)]
    webhooks: crate::operator::WebhookSettings,
}

impl ServiceFlags {
    /// Gives `operator` the flags that are settings, and returns the others.
    #[cfg_attr(not(feature = "webhook"), expect(unused_variables))]
    fn apply_to(self, operator: &mut Operator) -> Install {
        #[cfg(feature = "webhook")]
        {
            operator.settings.webhooks = self.webhooks;
        }
        Install {
            own_namespace: self.own_namespace,
            name: self.name,
            #[cfg(feature = "webhook")]
            cert_manager: self.cert_manager,
            ..Install::new("")
        }
    }
}

impl Cli {
    /// Calls `build` to create the operator, and then carries out the command on that operator.
    ///
    /// The commands `manifests` and `crds` need no cluster, so they give `build` a client whose
    /// requests all fail. The flags replace any [`Settings`] that `build` gives the operator.
    ///
    /// Under `--dry-run`, `build` gets a client that cannot change the cluster, like that of
    /// [`Context::client`](crate::Context::client). The report lists what it would have done.
    ///
    /// If `build` or the command fails, the error is printed to standard error and the result is
    /// [`ExitCode::FAILURE`]. That is also the result if `check` finds that something is missing.
    pub async fn execute(self, build: impl FnOnce(Client) -> Result<Operator>) -> ExitCode {
        match self.command.execute(build).await {
            Ok(exit_code) => exit_code,
            Err(error) => {
                _ = writeln!(io::stderr(), "error: {}", error_chain(&*error));
                ExitCode::FAILURE
            }
        }
    }
}

// This implementation lets a program use `Cli` as the subcommand of its own parser.
impl Subcommand for Cli {
    fn augment_subcommands(program: clap::Command) -> clap::Command {
        Command::augment_subcommands(program)
    }

    fn augment_subcommands_for_update(program: clap::Command) -> clap::Command {
        Command::augment_subcommands_for_update(program)
    }

    fn has_subcommand(name: &str) -> bool {
        Command::has_subcommand(name)
    }
}

impl Command {
    async fn execute(self, build: impl FnOnce(Client) -> Result<Operator>) -> Result<ExitCode> {
        match self {
            Self::Run {
                connection,
                settings,
            } => {
                let client = connection.client().await?;
                let operator = build_with(build, client, settings)?;
                operator.run().await?;
            }
            Self::Manifests {
                helm,
                install,
                settings,
            } => {
                let client = offline_client(&install.own_namespace);
                let operator = build(client)?.settings(settings);
                match helm {
                    Some(folder) => write_chart(&operator, &install, &folder)?,
                    None => print(&operator.manifests(&install)?)?,
                }
                if !cfg!(feature = "admin") {
                    writeln!(
                        io::stderr(),
                        "note: there are no probes, since lapstrake's `admin` feature is off"
                    )?;
                }
            }
            Self::Crds { service } => {
                let mut operator = build(offline_client(&service.own_namespace))?;
                let install = service.apply_to(&mut operator);
                print(&operator.crds_for(&install)?)?;
            }
            Self::Check {
                upgrade,
                connection,
                settings,
            } => {
                let client = connection.client().await?;
                let operator = build_with(build, client, settings)?;
                let (report, is_ok) = if upgrade {
                    let report = operator.check_upgrade().await?;
                    (report.to_string(), report.is_ok())
                } else {
                    let report = operator.check().await?;
                    (report.to_string(), report.is_ok())
                };
                print(&report)?;
                if !is_ok {
                    return Ok(ExitCode::FAILURE);
                }
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Connection {
    /// Creates a client for the cluster and the identity that the flags choose.
    async fn client(self) -> Result<Client, Error> {
        let mut config = match self.kubeconfig {
            Some(path) => read_kubeconfig(path).await?,
            None => infer_config().await?,
        };
        if let Some(account) = self.account {
            let namespace = account.namespace().unwrap_or_default();
            config = impersonating(config, namespace, account.name());
        }
        client_for(config)
    }
}

/// Builds the operator and gives it `settings`. The program may keep the client and use it at any
/// time, so for a dry run `build` gets one that cannot change the cluster.
fn build_with(
    build: impl FnOnce(Client) -> Result<Operator>,
    client: Client,
    settings: Settings,
) -> Result<Operator> {
    if !settings.dry_run {
        return Ok(build(client)?.settings(settings));
    }
    let dry_run = Arc::new(DryRunState::default());
    let client = dry_run.guard(client, "The operator's own client".into());
    let mut operator = build(client)?.settings(settings);
    operator.client_dry_run = Some(dry_run);
    Ok(operator)
}

/// Prints `text` to standard output, ending in exactly one newline. Unlike `println!`, this returns
/// an error and does not panic if the pipe is closed.
fn print(text: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{}", text.trim_end())
}

/// Parses the `NAMESPACE/NAME` of a service account.
fn parse_account(text: &str) -> Result<Key, &'static str> {
    match text.trim().split_once('/') {
        Some((namespace, name)) if is_dns_label(namespace) && is_dns_subdomain(name) => {
            Ok(Key::new(Some(namespace), name))
        }
        _ => Err("write a namespace and a name, as in default/hello"),
    }
}

/// Returns a client that has `namespace` as its default namespace, and that fails every request.
fn offline_client(namespace: &str) -> Client {
    let refuse = |_request| {
        let error = Error::new(ErrorKind::Usage, "this command uses no cluster");
        ready(Err::<http::Response<Body>, _>(error))
    };
    Client::new(tower::service_fn(refuse), namespace)
}
