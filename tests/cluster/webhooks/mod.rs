//! Admission and conversion webhooks, their certificates, and upgrades of a CRD.

mod admission;
mod caller;
mod certificates;
mod conversion;
mod migration;
mod serving;
mod shipping;
mod upgrades;

use crate::support::*;

impl World {
    /// Installs an operator that has no controller, and whose webhooks `add` gives it.
    async fn install_webhooks(&self, add: impl FnOnce(Operator) -> Operator) -> Operator {
        let build = |client| Ok(add(Operator::new("operator", client)));
        self.install(build).await.unwrap()
    }

    /// Runs such an operator, and waits until the API server can call it.
    async fn serve(&self, add: impl FnOnce(Operator) -> Operator) -> Running {
        let running = Running::new(self.install_webhooks(add).await);
        self.wait_for_webhooks(&running.operator).await.unwrap();
        running
    }
}
