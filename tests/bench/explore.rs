//! Measures how long the fault explorer takes to run every plan for `examples/site`.

#[path = "../cluster/exploring/site.rs"]
mod site;

use std::time::{Duration, Instant};

use lapstrake::Result;

/// The limit includes the start of the control plane.
const LIMIT: Duration = Duration::from_secs(60);

#[tokio::main]
async fn main() -> Result<()> {
    let began = Instant::now();
    let report = site::exploration().await?;
    let took = began.elapsed();
    println!("{report}\nThe exploration took {took:.1?}, and its limit is {LIMIT:?}.");
    if took > LIMIT {
        return Err("the exploration is past its limit".into());
    }
    Ok(())
}
