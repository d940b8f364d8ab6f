use std::{fmt, net::SocketAddr, time::Duration};

use clap::{Parser, builder::BoolishValueParser};
use k8s_openapi::jiff::SignedDuration;

use crate::{
    controller::Overrides,
    error::{Error, ErrorKind},
    object::{LabelSelector, Shard},
    source::Namespaces,
};

/// What whoever runs an operator decides. Each field is a flag and an environment variable.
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
/// [`Cli`](crate::Cli) takes them after `run`. Without clap, start from `Settings::default()` and set fields.
#[derive(Parser, Clone, Debug, PartialEq, Eq)]
#[command(about = None, long_about = None, next_help_heading = "Operator")]
#[non_exhaustive]
pub struct Settings {
    /// Watch only this namespace; repeat it, or put commas between several
    #[arg(
        long = "namespace",
        env = "LAPSTRAKE_NAMESPACE",
        value_name = "NAME",
        value_delimiter = ','
    )]
    pub namespaces: Vec<String>,
    /// Reconcile only the primaries that this label selector selects
    #[arg(long, env = "LAPSTRAKE_SELECTOR")]
    pub selector: Option<LabelSelector>,
    /// Reconcile only shard i of n, counting from 0
    #[arg(long, env = "LAPSTRAKE_SHARD", value_name = "i/n")]
    pub shard: Option<Shard>,
    /// Run at most this many passes of each controller at once
    #[arg(long, env = "LAPSTRAKE_CONCURRENCY", value_name = "PASSES")]
    pub concurrency: Option<usize>,
    /// Serve /healthz, /readyz and /metrics here, as in 0.0.0.0:8081
    #[arg(long, env = "LAPSTRAKE_ADMIN_ADDRESS", value_name = "IP:PORT", value_parser = address)]
    pub admin_address: Option<SocketAddr>,
    /// Serve a page that shows why each object is as it is, on 127.0.0.1:8082 or here. It asks for no password
    #[arg(long, env = "LAPSTRAKE_INSPECTOR", value_name = "IP:PORT", value_parser = local_address)]
    #[arg(num_args = 0..=1, default_missing_value = "127.0.0.1:8082")]
    pub inspector: Option<SocketAddr>,
    /// Give each primary one pass in which nothing is written, print what would change, and stop
    #[arg(long, env = "LAPSTRAKE_DRY_RUN", value_parser = BoolishValueParser::new())]
    pub dry_run: bool,
    /// Serve what can be watched and report the rest, where start-up would otherwise fail
    #[arg(long, env = "LAPSTRAKE_TOLERANT", value_parser = BoolishValueParser::new())]
    pub tolerant: bool,
    /// How long start-up keeps trying a server that fails or does not answer
    #[arg(long, env = "LAPSTRAKE_STARTUP_LIMIT", value_name = "TIME", value_parser = duration, default_value = "10s")]
    pub startup_limit: Duration,
    /// How long running passes get to finish on shutdown
    #[arg(long, env = "LAPSTRAKE_DRAIN_LIMIT", value_name = "TIME", value_parser = duration, default_value = "25s")]
    pub drain_limit: Duration,
    /// Run passes only while holding a Lease
    #[arg(long, env = "LAPSTRAKE_LEADER_ELECT", value_parser = BoolishValueParser::new())]
    pub leader_elect: bool,
    /// The Lease's name, if not the operator's
    #[arg(long, env = "LAPSTRAKE_LEASE_NAME", value_name = "NAME")]
    pub lease_name: Option<String>,
    /// The Lease's namespace, if not the client's
    #[arg(long, env = "LAPSTRAKE_LEASE_NAMESPACE", value_name = "NAME")]
    pub lease_namespace: Option<String>,
    /// How long a standby waits for a Lease that is not renewed
    #[arg(long, env = "LAPSTRAKE_LEASE_DURATION", value_name = "TIME", value_parser = duration, default_value = "15s")]
    pub lease_duration: Duration,
    /// How long a leader that cannot renew goes on
    #[arg(long, env = "LAPSTRAKE_RENEW_DEADLINE", value_name = "TIME", value_parser = duration, default_value = "10s")]
    pub renew_deadline: Duration,
    /// How often the Lease is renewed, or looked at
    #[arg(long, env = "LAPSTRAKE_RETRY_PERIOD", value_name = "TIME", value_parser = duration, default_value = "2s")]
    pub retry_period: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            namespaces: Vec::new(),
            selector: None,
            shard: None,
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
        }
    }
}

impl Settings {
    /// The namespaces that were named, if any were.
    pub(super) fn overrides(&self) -> Overrides {
        Overrides {
            concurrency: self.concurrency,
            namespaces: self.named_namespaces(),
            selector: self.selector.clone(),
            shard: self.shard,
            dry_run: self.dry_run,
            is_inspected: self.inspector.is_some(),
        }
    }

    pub(crate) fn named_namespaces(&self) -> Option<Namespaces> {
        let names: Vec<&str> = self
            .namespaces
            .iter()
            .map(|name| name.trim())
            .filter(|name| !name.is_empty())
            .collect();
        (!names.is_empty()).then(|| names.into())
    }

    /// The name of the Lease of `shard`.
    pub(crate) fn lease_name(&self, operator: &str, shard: Option<Shard>) -> String {
        let family = self.lease_name.as_deref().unwrap_or(operator);
        shard.map_or_else(
            || family.into(),
            |shard| format!("{family}-{}-of-{}", shard.index, shard.count),
        )
    }

    /// The flags that give these settings.
    pub(crate) fn flags(&self) -> Vec<String> {
        let usual = Self::default();
        usual
            .values()
            .into_iter()
            .zip(self.values())
            .filter(|(usual, ours)| usual != ours)
            .filter_map(|(_, flag)| flag)
            .collect()
    }

    fn values(&self) -> [Option<String>; 16] {
        fn value(name: &str, value: Option<impl fmt::Display>) -> Option<String> {
            value.map(|value| format!("--{name}={value}"))
        }
        let switch = |name: &str, is_on: bool| is_on.then(|| format!("--{name}"));
        let time = |name, time: Duration| {
            value(
                name,
                SignedDuration::try_from(time)
                    .ok()
                    .map(|time| format!("{time:#}")),
            )
        };
        [
            value("namespace", Some(self.namespaces.join(","))),
            value("selector", self.selector.as_ref()),
            value("shard", self.shard),
            value("concurrency", self.concurrency),
            value("admin-address", self.admin_address),
            value("inspector", self.inspector),
            switch("dry-run", self.dry_run),
            switch("tolerant", self.tolerant),
            time("startup-limit", self.startup_limit),
            time("drain-limit", self.drain_limit),
            switch("leader-elect", self.leader_elect),
            value("lease-name", self.lease_name.as_ref()),
            value("lease-namespace", self.lease_namespace.as_ref()),
            time("lease-duration", self.lease_duration),
            time("renew-deadline", self.renew_deadline),
            time("retry-period", self.retry_period),
        ]
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let refuse = |cause: String, remedy| {
            Err(
                Error::cannot(ErrorKind::Config, "run with", "these settings", cause)
                    .remedy(remedy),
            )
        };
        let Self {
            lease_duration: lease,
            renew_deadline: deadline,
            retry_period: period,
            ..
        } = *self;
        self.named_namespaces()
            .map_or(Ok(()), |namespaces| namespaces.check())?;
        if self.concurrency == Some(0) {
            return refuse(
                "with a concurrency of 0 no pass would run".into(),
                "give 1 or more",
            );
        }
        if !self.leader_elect {
            return Ok(());
        }
        if lease.subsec_nanos() != 0 || i32::try_from(lease.as_secs()).is_err() {
            return refuse(
                format!("a Lease cannot hold a duration of {lease:?}"),
                "give whole seconds",
            );
        }
        // client-go notices a renewal only to the second.
        if lease < deadline.saturating_add(Duration::from_secs(1)) {
            let cause = format!(
                "with a lease duration of {lease:?} and a renew deadline of {deadline:?}, two could lead at once"
            );
            return refuse(
                cause,
                "make the duration at least a second longer than the deadline",
            );
        }
        if period.is_zero() || deadline < period.saturating_mul(2) {
            let cause = format!(
                "with a retry period of {period:?} and a renew deadline of {deadline:?}, a leader could not keep its Lease"
            );
            return refuse(
                cause,
                "make the period more than 0 and at most half the deadline",
            );
        }
        Ok(())
    }
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = text
        .trim()
        .parse::<SignedDuration>()
        .ok()
        .and_then(|duration| duration.try_into().ok());
    parsed.ok_or("write a time with its unit, as in 500ms, 15s or 1m30s")
}

/// Also takes `:8081`, as Go's programs do, for every interface.
fn address(text: &str) -> Result<SocketAddr, &'static str> {
    address_on("0.0.0.0", text)
}

/// Here `:8082` is on loopback.
fn local_address(text: &str) -> Result<SocketAddr, &'static str> {
    address_on("127.0.0.1", text)
}

fn address_on(usual: &str, text: &str) -> Result<SocketAddr, &'static str> {
    let host = if text.trim().starts_with(':') {
        usual
    } else {
        ""
    };
    format!("{host}{}", text.trim())
        .parse()
        .map_err(|_| "write an IP address and a port, as in 0.0.0.0:8081 or 127.0.0.1:8081")
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_setting_comes_back_from_its_flag() {
        let line = "op --namespace a,b --selector a=b,!c --shard 1/2 --concurrency 3 --admin-address :1 --inspector :2 \
            --dry-run --tolerant --startup-limit 1.5s --drain-limit 61m --leader-elect --lease-name l --lease-namespace n \
            --lease-duration 1m --renew-deadline 9s --retry-period 5ms";
        let settings = Settings::parse_from(line.split_whitespace());
        assert_eq!(
            settings.flags().len(),
            Settings::command().get_arguments().count()
        );
        assert_eq!(
            Settings::parse_from(["op".into()].into_iter().chain(settings.flags())),
            settings
        );
        assert_eq!(Settings::default().flags(), [""; 0]);
    }
}
