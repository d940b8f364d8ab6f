//! The command line that any operator can have.

use std::{
    future::ready,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use clap::{Args, Parser, Subcommand};
use kube::{Client, client::Body};

use super::Install;
use crate::{
    api::{client_for, impersonating, infer_config, read_kubeconfig},
    error::{Error, ErrorKind, Result, error_chain},
    object::{Key, is_dns_label, is_dns_subdomain},
    operator::{Operator, Settings},
};

/// The commands `run`, `manifests`, `crds` and `check`.
///
/// ```no_run
/// use lapstrake::{k8s_openapi::api::core::v1::ConfigMap, prelude::*};
///
/// fn operator(client: Client) -> Result<Operator> {
///     Ok(Controller::<ConfigMap>::new("mirror", client).build(ServiceBuilder::new(), no_handler)?.into_operator())
/// }
///
/// #[tokio::main]
/// async fn main() -> ExitCode {
///     Cli::parse().execute(operator).await
/// }
/// ```
///
/// A program with flags of its own puts it in its parser with `#[command(subcommand)]`.
#[derive(Parser, Debug)]
#[command(about = None, long_about = None)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand, Debug)]
enum Command {
    /// Run the operator until SIGTERM or SIGINT
    Run {
        #[command(flatten)]
        access: Access,
        #[command(flatten)]
        settings: Settings,
    },
    /// Print the YAML that installs it, for `kubectl apply -f -`. The flags of `run` are passed on to it
    Manifests {
        #[command(flatten)]
        install: Install,
        #[command(flatten)]
        settings: Settings,
    },
    /// Print only its CRDs
    Crds,
    /// Ask the cluster which kinds and rights are missing to run with these flags, and fail if any is
    Check {
        #[command(flatten)]
        access: Access,
        #[command(flatten)]
        settings: Settings,
    },
}

#[derive(Args, Debug)]
struct Access {
    /// Use this kubeconfig, and not KUBECONFIG, ~/.kube/config or the pod's account
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Act as this service account, in its namespace. It takes the right to impersonate
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = account)]
    account: Option<Key>,
}

impl Cli {
    /// Carries the command out on the operator that `build` makes, and prints any failure to standard error.
    ///
    /// For `manifests` and `crds`, `build` gets a client that reaches no cluster. The flags replace any settings that
    /// `build` gives.
    pub async fn execute(self, build: impl FnOnce(Client) -> Result<Operator>) -> ExitCode {
        self.command.execute(build).await.unwrap_or_else(|error| {
            _ = writeln!(io::stderr(), "error: {}", error_chain(&*error));
            ExitCode::FAILURE
        })
    }
}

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
        let print = |text: String| writeln!(io::stdout(), "{}", text.trim_end());
        match self {
            Self::Run { access, settings } => {
                build(access.client().await?)?
                    .settings(settings)
                    .run()
                    .await?
            }
            Self::Manifests { install, settings } => {
                print(
                    build(offline(&install.own_namespace))?
                        .settings(settings)
                        .manifests(&install)?,
                )?;
                if !cfg!(feature = "admin") {
                    writeln!(
                        io::stderr(),
                        "note: there are no probes, since lapstrake's `admin` feature is off"
                    )?;
                }
            }
            Self::Crds => print(build(offline("default"))?.crds()?)?,
            Self::Check { access, settings } => {
                let found = build(access.client().await?)?
                    .settings(settings)
                    .check()
                    .await?;
                print(found.to_string())?;
                if !found.passes() {
                    return Ok(ExitCode::FAILURE);
                }
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Access {
    async fn client(self) -> Result<Client, Error> {
        let config = match self.kubeconfig {
            Some(path) => read_kubeconfig(path).await?,
            None => infer_config().await?,
        };
        client_for(match self.account {
            Some(account) => impersonating(
                config,
                account.namespace().unwrap_or_default(),
                account.name(),
            ),
            None => config,
        })
    }
}

fn account(text: &str) -> Result<Key, &'static str> {
    let parts = text
        .trim()
        .split_once('/')
        .filter(|(namespace, name)| is_dns_label(namespace) && is_dns_subdomain(name));
    parts
        .map(|(namespace, name)| Key::new(Some(namespace), name))
        .ok_or("write a namespace and a name, as in default/hello")
}

fn offline(namespace: &str) -> Client {
    let refuse = |_| {
        ready(Err::<http::Response<Body>, _>(Error::new(
            ErrorKind::Usage,
            "this command uses no cluster",
        )))
    };
    Client::new(tower::service_fn(refuse), namespace)
}
