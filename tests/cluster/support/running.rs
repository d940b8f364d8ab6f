use clap::Parser;
use lapstrake::{Error, Pipeline, Settings};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::*;

#[derive(Parser)]
pub(crate) struct Flags {
    #[command(flatten)]
    pub(crate) settings: Settings,
}

pub(crate) fn flags(line: &str) -> Settings {
    Flags::try_parse_from(["operator"].into_iter().chain(line.split_whitespace()))
        .unwrap()
        .settings
}

/// Runs one controller with the settings that a command line gives.
pub(crate) fn launch(pipeline: Result<Pipeline, Error>, line: &str) -> Running {
    Running::new(pipeline.unwrap().into_operator().settings(flags(line)))
}

pub(crate) struct Running {
    stop: CancellationToken,
    pub(crate) operator: Operator,
    pub(crate) task: JoinHandle<Result<(), Error>>,
}

impl Running {
    pub(crate) fn new(operator: Operator) -> Self {
        let stop = CancellationToken::new();
        Self {
            task: tokio::spawn(operator.run_until(stop.clone().cancelled_owned())),
            stop,
            operator,
        }
    }

    /// Waits until the text of its readiness holds `text`, and gives all of it.
    pub(crate) async fn until_health(&self, text: &str) -> String {
        let check = || async {
            let health = self.operator.health().to_string();
            if health.contains(text) {
                Ok(health)
            } else {
                Err(health)
            }
        };
        eventually(text, check).await.unwrap()
    }

    pub(crate) async fn until_ready(&self) {
        let check = || async {
            Some(self.operator.health())
                .filter(|health| !health.is_ready())
                .map_or(Ok(()), Err)
        };
        eventually("readiness", check).await.unwrap();
    }

    /// The inspector's URL.
    pub(crate) async fn inspector(&self) -> String {
        let address = eventually("the inspector", || async {
            self.operator.inspector_address().ok_or("not yet")
        });
        format!("http://{}/", address.await.unwrap())
    }

    pub(crate) fn leads(&self) -> bool {
        self.operator.health().leading
    }

    pub(crate) async fn failure(self) -> Error {
        tokio::time::timeout(Duration::from_secs(60), self.task)
            .await
            .unwrap()
            .unwrap()
            .unwrap_err()
    }

    pub(crate) fn ask_to_stop(&self) {
        self.stop.cancel();
    }

    pub(crate) async fn stop(self) {
        self.ask_to_stop();
        self.task.await.unwrap().unwrap();
    }
}

/// Asks the admin server whose address this test has last logged, and gives the status code and the body.
pub(crate) async fn admin_get(path: &str) -> (u16, String) {
    let line = until_logged("the admin server is listening").await;
    http_get(&format!(
        "http://{}{path}",
        line.rsplit_once("address=").unwrap().1
    ))
    .await
}

#[allow(deprecated, reason = "the provider that the library installs")]
pub(crate) fn http_client() -> reqwest::Client {
    _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder().no_proxy().build().unwrap()
}

pub(crate) async fn http_get(url: &str) -> (u16, String) {
    let answer = http_client().get(url).send().await.unwrap();
    (answer.status().as_u16(), answer.text().await.unwrap())
}
