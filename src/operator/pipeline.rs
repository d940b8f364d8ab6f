//! Runs a single controller as an operator.

use super::Operator;
use crate::{controller::Pipeline, error::Error};

impl Pipeline {
    /// An operator with this one controller, and its name and client.
    pub fn into_operator(self) -> Operator {
        Operator::new(self.name(), self.client().clone()).controller(self)
    }

    /// Runs it alone with the default settings, as [`Operator::run`] does.
    pub async fn run(self) -> Result<(), Error> {
        self.into_operator().run().await
    }
}
