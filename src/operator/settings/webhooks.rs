//! The settings of the webhook server.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use clap::Args;

use super::{duration_flag, invalid, parse_admin_address, parse_duration, value_flag};
use crate::error::Error;

/// A certificate must last long enough for the steps of a rotation to fit in its last third.
const MIN_CERTIFICATE_LIFETIME: Duration = Duration::from_secs(10);
const MAX_CERTIFICATE_LIFETIME: Duration = Duration::from_secs(87_600 * 3600);

/// The part of [`Settings`](crate::Settings) that applies to an operator with
/// [webhooks](crate::webhook).
#[derive(Args, Clone, Debug, PartialEq, Eq)]
#[command(about = None, long_about = None, next_help_heading = "Webhooks")]
#[non_exhaustive]
pub struct WebhookSettings {
    /// Serve the webhooks over HTTPS on this address.
    #[arg(
        id = "webhook_address",
        long = "webhook-address",
        env = "LAPSTRAKE_WEBHOOK_ADDRESS",
        value_name = "IP:PORT",
        value_parser = parse_admin_address,
        default_value = "0.0.0.0:9443"
    )]
    pub address: SocketAddr,

    /// The name of the Service that leads to the webhooks, and of the Secret with its certificate.
    /// The default is the operator's name followed by `-webhook`.
    #[arg(
        id = "webhook_service",
        long = "webhook-service",
        env = "LAPSTRAKE_WEBHOOK_SERVICE",
        value_name = "NAME"
    )]
    pub service: Option<String>,

    /// Read tls.crt and tls.key from this folder, instead of making certificates. Whoever puts them
    /// there must also inject the caBundle.
    #[arg(
        id = "webhook_certificates",
        long = "webhook-certificates",
        env = "LAPSTRAKE_WEBHOOK_CERTIFICATES",
        value_name = "FOLDER"
    )]
    pub certificates: Option<PathBuf>,

    /// How long each certificate that the operator makes is valid. It is replaced well before then.
    #[arg(
        id = "webhook_certificate_lifetime",
        long = "webhook-certificate-lifetime",
        env = "LAPSTRAKE_WEBHOOK_CERTIFICATE_LIFETIME",
        value_name = "TIME",
        value_parser = parse_duration,
        default_value = "2160h"
    )]
    pub certificate_lifetime: Duration,

    /// How long the webhooks are still served after SIGTERM, while the Service drops this replica.
    #[arg(
        id = "webhook_linger",
        long = "webhook-linger",
        env = "LAPSTRAKE_WEBHOOK_LINGER",
        value_name = "TIME",
        value_parser = parse_duration,
        default_value = "5s"
    )]
    pub linger: Duration,
}

impl Default for WebhookSettings {
    fn default() -> Self {
        Self {
            address: SocketAddr::from((Ipv4Addr::UNSPECIFIED, 9443)),
            service: None,
            certificates: None,
            certificate_lifetime: Duration::from_secs(2160 * 3600),
            linger: Duration::from_secs(5),
        }
    }
}

impl WebhookSettings {
    /// Returns the flag for each field, or `None` for a field that is unset.
    pub(super) fn flag_of_each_field(&self) -> [Option<String>; 5] {
        let folder = self.certificates.as_ref().map(|folder| folder.display());
        [
            value_flag("webhook-address", Some(self.address)),
            value_flag("webhook-service", self.service.as_ref()),
            value_flag("webhook-certificates", folder),
            duration_flag("webhook-certificate-lifetime", self.certificate_lifetime),
            duration_flag("webhook-linger", self.linger),
        ]
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        if self.certificate_lifetime < MIN_CERTIFICATE_LIFETIME {
            let cause = format!(
                "a certificate that lasts for {:?} could not be replaced in time",
                self.certificate_lifetime
            );
            return Err(invalid(&cause, "give at least 10s"));
        }
        if self.certificate_lifetime > MAX_CERTIFICATE_LIFETIME {
            let cause = "a certificate may last for ten years at most";
            return Err(invalid(cause, "give at most 87600h"));
        }
        Ok(())
    }
}
