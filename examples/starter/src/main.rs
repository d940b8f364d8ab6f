//! An operator with the commands `run`, `manifests`, `crds` and `check`.

mod api;
mod operator;
#[cfg(test)]
mod tests;

use lapstrake::prelude::*;

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let _telemetry = lapstrake::telemetry::init()?;
    Ok(Cli::parse().execute(operator::operator).await)
}
