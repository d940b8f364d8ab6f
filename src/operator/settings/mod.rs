//! Defines an operator's settings, with their flags, environment variables and limits.

#[cfg(feature = "webhook")]
mod webhooks;

use std::{fmt, net::SocketAddr, time::Duration};

use clap::{Parser, builder::BoolishValueParser};
use k8s_openapi::jiff::SignedDuration;

use crate::{
    controller::Overrides,
    error::{Error, ErrorKind},
    object::{LabelSelector, Shard},
    source::Namespaces,
};
#[cfg(feature = "webhook")]
pub use webhooks::WebhookSettings;

/// The options that are chosen when an operator is deployed or started.
///
/// Each field is also a command-line flag and an environment variable.
///
/// ```
/// use clap::Parser;
///
/// #[derive(Parser)]
/// struct Args {
///     #[command(flatten)]
///     settings: lapstrake::Settings,
/// }
///
/// let args = Args::parse_from(["operator", "--namespace", "a,b", "--leader-elect"]);
/// assert!(args.settings.leader_elect);
/// ```
///
/// [`Cli`](crate::Cli) accepts these flags after its `run` command. In a program that does not use
/// clap, start from `Settings::default()` and set the fields that you need.
#[derive(Parser, Clone, Debug, PartialEq, Eq)]
#[command(about = None, long_about = None, next_help_heading = "Operator")]
#[non_exhaustive]
pub struct Settings {
    /// Watch only this namespace. To watch several, repeat the flag or separate them with commas.
    #[arg(
        long = "namespace",
        env = "LAPSTRAKE_NAMESPACE",
        value_name = "NAME",
        value_delimiter = ','
    )]
    pub namespaces: Vec<String>,

    /// Reconcile only the primaries that match this label selector.
    #[arg(long, env = "LAPSTRAKE_SELECTOR")]
    pub selector: Option<LabelSelector>,

    /// Divide the primaries into n shards, and reconcile only shard i, counting from 0.
    #[arg(long, env = "LAPSTRAKE_SHARD", value_name = "i/n")]
    pub shard: Option<Shard>,

    /// Spread the primaries over all running replicas, and move them when replicas come and go. This
    /// takes the place of leader election, and uses its Lease settings.
    #[arg(long, env = "LAPSTRAKE_BALANCE", value_parser = BoolishValueParser::new())]
    pub balance: bool,

    /// Run at most this many reconciles at once in each controller.
    #[arg(long, env = "LAPSTRAKE_CONCURRENCY", value_name = "PASSES")]
    pub concurrency: Option<usize>,

    /// Serve /healthz, /readyz and /metrics on this address. 0.0.0.0:8081 means every interface,
    /// over IPv4 and IPv6.
    #[arg(
        long,
        env = "LAPSTRAKE_ADMIN_ADDRESS",
        value_name = "IP:PORT",
        value_parser = parse_admin_address
    )]
    pub admin_address: Option<SocketAddr>,

    /// Serve a web page that explains the state of each primary, on this address or else on
    /// 127.0.0.1:8082. The page has no authentication.
    #[arg(
        long,
        env = "LAPSTRAKE_INSPECTOR",
        value_name = "IP:PORT",
        value_parser = parse_inspector_address,
        num_args = 0..=1,
        default_missing_value = "127.0.0.1:8082"
    )]
    pub inspector: Option<SocketAddr>,

    /// Reconcile each primary once without storing any write, print what would change, and stop.
    #[arg(long, env = "LAPSTRAKE_DRY_RUN", value_parser = BoolishValueParser::new())]
    pub dry_run: bool,

    /// Start even if some watches fail. The primaries that do not need those watches are
    /// reconciled, and /readyz reports the failures.
    #[arg(long, env = "LAPSTRAKE_TOLERANT", value_parser = BoolishValueParser::new())]
    pub tolerant: bool,

    /// How long start-up keeps trying an API server that fails or does not answer.
    #[arg(
        long,
        env = "LAPSTRAKE_STARTUP_LIMIT",
        value_name = "TIME",
        value_parser = parse_duration,
        default_value = "10s"
    )]
    pub startup_limit: Duration,

    /// How long running reconciles get to finish on shutdown, before they are cancelled.
    #[arg(
        long,
        env = "LAPSTRAKE_DRAIN_LIMIT",
        value_name = "TIME",
        value_parser = parse_duration,
        default_value = "25s"
    )]
    pub drain_limit: Duration,

    /// Turn on leader election, so that only the replica that holds a Lease reconciles.
    #[arg(long, env = "LAPSTRAKE_LEADER_ELECT", value_parser = BoolishValueParser::new())]
    pub leader_elect: bool,

    /// The name of the Lease for leader election. The default is the operator's name.
    #[arg(long, env = "LAPSTRAKE_LEASE_NAME", value_name = "NAME")]
    pub lease_name: Option<String>,

    /// The namespace of the Lease for leader election. The default is the client's namespace.
    #[arg(long, env = "LAPSTRAKE_LEASE_NAMESPACE", value_name = "NAME")]
    pub lease_namespace: Option<String>,

    /// How long a standby replica waits before it takes over a Lease that is not being renewed.
    #[arg(
        long,
        env = "LAPSTRAKE_LEASE_DURATION",
        value_name = "TIME",
        value_parser = parse_duration,
        default_value = "15s"
    )]
    pub lease_duration: Duration,

    /// How long the leader keeps reconciling after its last successful renewal of the Lease.
    #[arg(
        long,
        env = "LAPSTRAKE_RENEW_DEADLINE",
        value_name = "TIME",
        value_parser = parse_duration,
        default_value = "10s"
    )]
    pub renew_deadline: Duration,

    /// How often the leader renews the Lease, and how often a standby replica checks it.
    #[arg(
        long,
        env = "LAPSTRAKE_RETRY_PERIOD",
        value_name = "TIME",
        value_parser = parse_duration,
        default_value = "2s"
    )]
    pub retry_period: Duration,

    /// The settings of the webhook server.
    #[cfg(feature = "webhook")]
    #[command(flatten)]
    pub webhooks: WebhookSettings,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            namespaces: Vec::new(),
            selector: None,
            shard: None,
            balance: false,
            concurrency: None,
            admin_address: None,
            inspector: None,
            dry_run: false,
            tolerant: false,
            startup_limit: Duration::from_secs(10),
            drain_limit: Duration::from_secs(25),
            leader_elect: false,
            lease_name: None,
            lease_namespace: None,
            lease_duration: Duration::from_secs(15),
            renew_deadline: Duration::from_secs(10),
            retry_period: Duration::from_secs(2),
            #[cfg(feature = "webhook")]
            webhooks: WebhookSettings::default(),
        }
    }
}

impl Settings {
    /// Returns the settings that apply to each of the operator's controllers.
    pub(super) fn overrides(&self) -> Overrides {
        Overrides {
            sandbox: None,
            concurrency: self.concurrency,
            namespaces: self.named_namespaces(),
            selector: self.selector.clone(),
            shard: self.shard,
            balance: self.balance,
            dry_run: self.dry_run,
            is_inspected: self.inspector.is_some(),
        }
    }

    /// Returns the namespaces that these settings name, or `None` if they name none.
    pub(crate) fn named_namespaces(&self) -> Option<Namespaces> {
        let names = self.namespace_names();
        if names.is_empty() {
            return None;
        }
        Some(names.into())
    }

    /// Blank names are ignored, so an empty `LAPSTRAKE_NAMESPACE` means the same as an unset one.
    pub(crate) fn namespace_names(&self) -> Vec<&str> {
        self.namespaces
            .iter()
            .map(|name| name.trim())
            .filter(|name| !name.is_empty())
            .collect()
    }

    /// Returns the name of the Lease that `shard` of the operator called `operator` uses. With no
    /// shard, the name has no suffix.
    pub(crate) fn lease_name(&self, operator: &str, shard: Option<Shard>) -> String {
        let base = self.lease_name.as_deref().unwrap_or(operator);
        match shard {
            Some(shard) => format!("{base}-{}-of-{}", shard.index, shard.count),
            None => base.into(),
        }
    }

    /// Returns the command-line flags that reproduce these settings. Settings that have their
    /// default value are left out.
    pub(crate) fn flags(&self) -> Vec<String> {
        let defaults = Self::default().flag_of_each_field();
        let mut flags = Vec::new();
        for (flag, default) in self.flag_of_each_field().into_iter().zip(defaults) {
            if flag != default
                && let Some(flag) = flag
            {
                flags.push(flag);
            }
        }
        flags
    }

    /// Returns the flag for each field, or `None` for a field that is unset or switched off.
    fn flag_of_each_field(&self) -> Vec<Option<String>> {
        let mut flags = Vec::new();
        flags.extend([
            value_flag("namespace", Some(self.namespaces.join(","))),
            value_flag("selector", self.selector.as_ref()),
            value_flag("shard", self.shard),
            switch_flag("balance", self.balance),
            value_flag("concurrency", self.concurrency),
            value_flag("admin-address", self.admin_address),
            value_flag("inspector", self.inspector),
            switch_flag("dry-run", self.dry_run),
            switch_flag("tolerant", self.tolerant),
            duration_flag("startup-limit", self.startup_limit),
            duration_flag("drain-limit", self.drain_limit),
            switch_flag("leader-elect", self.leader_elect),
            value_flag("lease-name", self.lease_name.as_ref()),
            value_flag("lease-namespace", self.lease_namespace.as_ref()),
            duration_flag("lease-duration", self.lease_duration),
            duration_flag("renew-deadline", self.renew_deadline),
            duration_flag("retry-period", self.retry_period),
        ]);
        #[cfg(feature = "webhook")]
        flags.extend(self.webhooks.flag_of_each_field());
        flags
    }

    /// Fails with [`ErrorKind::Config`] if an operator could not run safely with these settings.
    pub(crate) fn check(&self) -> Result<(), Error> {
        if let Some(namespaces) = self.named_namespaces() {
            namespaces.check()?;
        }
        if self.concurrency == Some(0) {
            return Err(invalid(
                "with a concurrency of 0 no pass would run",
                "give 1 or more",
            ));
        }
        if self.balance && self.shard.is_some() {
            return Err(invalid(
                "--balance and --shard divide the primaries in different ways",
                "leave one out",
            ));
        }
        if self.leader_elect || self.balance {
            self.check_election_timings()?;
        }
        #[cfg(feature = "webhook")]
        self.webhooks.check()?;
        Ok(())
    }

    /// Checks that two replicas cannot lead at once, and that a leader has time to renew its Lease.
    fn check_election_timings(&self) -> Result<(), Error> {
        let lease = self.lease_duration;
        let deadline = self.renew_deadline;
        let period = self.retry_period;

        // A Lease stores its duration as a 32-bit number of seconds.
        if lease.subsec_nanos() != 0 || i32::try_from(lease.as_secs()).is_err() {
            let cause = format!("a Lease cannot hold a duration of {lease:?}");
            return Err(invalid(&cause, "give whole seconds"));
        }
        // A candidate that uses client-go sees renewal times only to the second, so it can miss a
        // renewal and start its wait up to a second early.
        if lease < deadline.saturating_add(Duration::from_secs(1)) {
            let cause = format!(
                "with a lease duration of {lease:?} and a renew deadline of {deadline:?}, two \
                 could lead at once"
            );
            let remedy = "make the duration at least a second longer than the deadline";
            return Err(invalid(&cause, remedy));
        }
        if period.is_zero() || deadline < period.saturating_mul(2) {
            let cause = format!(
                "with a retry period of {period:?} and a renew deadline of {deadline:?}, a leader \
                 could not keep its Lease"
            );
            let remedy = "make the period more than 0 and at most half the deadline";
            return Err(invalid(&cause, remedy));
        }
        Ok(())
    }
}

/// Returns the error for settings that an operator cannot run with.
fn invalid(cause: &str, remedy: &str) -> Error {
    Error::cannot(ErrorKind::Config, "run with", "these settings", cause).remedy(remedy)
}

/// Formats `--name=value`, if there is a value.
fn value_flag(name: &str, value: Option<impl fmt::Display>) -> Option<String> {
    value.map(|value| format!("--{name}={value}"))
}

/// Formats `--name`, if the switch is on.
fn switch_flag(name: &str, is_on: bool) -> Option<String> {
    is_on.then(|| format!("--{name}"))
}

/// Formats `--name=duration` in a form that [`parse_duration`] accepts.
fn duration_flag(name: &str, duration: Duration) -> Option<String> {
    let duration = SignedDuration::try_from(duration).ok()?;
    Some(format!("--{name}={duration:#}"))
}

/// Parses a duration that has a unit and is not negative, such as `500ms` or `1m30s`.
fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    const HINT: &str = "write a time with its unit, as in 500ms, 15s or 1m30s";
    let duration: SignedDuration = text.trim().parse().map_err(|_| HINT)?;
    duration.try_into().map_err(|_| HINT)
}

/// Parses the address of the admin server. A port alone, such as `:8081`, means every interface, as
/// it does in Go programs.
fn parse_admin_address(text: &str) -> Result<SocketAddr, &'static str> {
    parse_address(text, "0.0.0.0")
}

/// Parses the address of the inspector. A port alone, such as `:8082`, means loopback, because the
/// inspector has no authentication.
fn parse_inspector_address(text: &str) -> Result<SocketAddr, &'static str> {
    parse_address(text, "127.0.0.1")
}

/// Parses `IP:PORT`, or `:PORT` with `default_ip` as the IP address.
fn parse_address(text: &str, default_ip: &str) -> Result<SocketAddr, &'static str> {
    let text = text.trim();
    let parsed = if text.starts_with(':') {
        format!("{default_ip}{text}").parse()
    } else {
        text.parse()
    };
    parsed.map_err(|_| "write an IP address and a port, as in 0.0.0.0:8081 or 127.0.0.1:8081")
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_setting_comes_back_from_its_flag() {
        let line = "op --namespace a,b --selector a=b,!c --shard 1/2 --balance --concurrency 3 \
            --admin-address :1 --inspector :2 --dry-run --tolerant --startup-limit 1.5s \
            --drain-limit 61m --leader-elect --lease-name l --lease-namespace n \
            --lease-duration 1m --renew-deadline 9s --retry-period 5ms --webhook-address :3 \
            --webhook-service s --webhook-certificates /tls --webhook-certificate-lifetime 1h \
            --webhook-linger 1s";
        let settings = Settings::parse_from(line.split_whitespace());
        let flags = settings.flags();
        assert_eq!(flags.len(), Settings::command().get_arguments().count());

        let mut arguments = vec!["op".to_owned()];
        arguments.extend(flags);
        assert_eq!(Settings::parse_from(arguments), settings);

        assert_eq!(Settings::default().flags(), [""; 0]);
    }
}
