//! Runs a single controller as an operator.

use super::Operator;
use crate::{controller::Pipeline, error::Error};

impl Pipeline {
    /// Creates an operator that has only this controller. The operator takes the controller's name
    /// and client.
    pub fn into_operator(self) -> Operator {
        Operator::new(self.name(), self.client().clone()).controller(self)
    }

    /// Runs this controller alone, with the default settings, until SIGTERM or SIGINT.
    ///
    /// # Errors
    ///
    /// Fails in the ways that [`Operator::run`] lists, such as
    /// [`ErrorKind::Forbidden`](crate::ErrorKind::Forbidden) if a watched kind may not be listed,
    /// and [`ErrorKind::UnknownKind`](crate::ErrorKind::UnknownKind) if its CRD is not installed.
    pub async fn run(self) -> Result<(), Error> {
        self.into_operator().run().await
    }
}
