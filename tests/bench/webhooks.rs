//! Measures the time that a validator adds to a write, and how many reviews one replica answers.

#[path = "../cluster/webhooks/caller.rs"]
mod caller;

use std::time::{Duration, Instant};

use cpu_time::ProcessTime;
use futures::future::join_all;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use lapstrake::{
    prelude::*,
    testkit::Sandbox,
    webhook::{Review, Validator, Verdict},
};
use serde_json::json;

use caller::{Caller, review_of};

const WRITES: usize = 2000;
const CONNECTIONS: usize = 16;
const LOAD_TIME: Duration = Duration::from_secs(10);

async fn validate(review: Review<ConfigMap>) -> Result<Verdict> {
    let is_empty = review.object().data.is_none();
    Ok(Verdict::allow().deny_if(is_empty, "data", "is required"))
}

#[tokio::main]
async fn main() -> Result<()> {
    let sandbox = Sandbox::new().await?;
    let validator = Validator::new("data", validate).object_selector("validated=true");
    let build = |client| Ok(Operator::new("bench", client).validator(validator));
    let operator = sandbox.install(build).await?;
    tokio::spawn(operator.run_until(std::future::pending()));
    sandbox.wait_for_webhooks(&operator).await?;

    // The two objects are written in turn, so that both series meet the same noise.
    let api = Api::<ConfigMap>::default_namespaced(sandbox.admin());
    let apply = async |is_validated: &str, data: serde_json::Value| {
        let metadata = json!({"name": is_validated, "labels": {"validated": is_validated}});
        let object =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data});
        let options = PatchParams::apply("bench");
        api.patch(is_validated, &options, &Patch::Apply(object))
            .await
    };
    let refusal = apply("true", json!(null)).await.unwrap_err().to_string();
    assert!(refusal.contains("data: is required"), "{refusal}");
    let mut times = [Vec::new(), Vec::new()];
    for count in 0..WRITES {
        for (is_validated, times) in ["false", "true"].into_iter().zip(&mut times) {
            let began = Instant::now();
            apply(
                is_validated,
                json!({"count": count.to_string(), "text": "x".repeat(1024)}),
            )
            .await?;
            times.push(began.elapsed());
        }
    }
    for (name, times) in ["without a validator", "with a validator"]
        .iter()
        .zip(&mut times)
    {
        times.sort();
        let [median, tail] = [WRITES / 2, WRITES * 99 / 100].map(|index| times[index]);
        println!("An apply {name:20} median {median:.2?}, 99th percentile {tail:.2?}");
    }

    let caller = Caller::of(&sandbox).await;
    let body = review_of(&"x".repeat(1024));
    let (began, cpu) = (Instant::now(), ProcessTime::now());
    let client = async |_| {
        let mut connection = caller.connect().await;
        let mut answered = 0;
        while began.elapsed() < LOAD_TIME {
            let response = connection.post(&caller.path, body.clone()).await;
            assert_eq!(response.body()["response"]["allowed"], true);
            answered += 1;
        }
        answered
    };
    let answered: u32 = join_all((0..CONNECTIONS).map(client)).await.iter().sum();
    println!(
        "{:.0} reviews a second on {CONNECTIONS} connections, and {:.0?} of CPU for each, with the \
         client and the stand-in Service",
        f64::from(answered) / began.elapsed().as_secs_f64(),
        cpu.elapsed() / answered,
    );
    Ok(())
}
