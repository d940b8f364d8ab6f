//! The dashboard's counts of primaries, for each way of running replicas.

use super::{metrics::promtool, *};

#[tokio::test]
#[ignore = "needs Prometheus"]
async fn the_dashboard_counts_each_primary_once_however_the_replicas_share_them() {
    let dashboard: Value = include_str!("../../../docs/dashboard.json")
        .parse()
        .unwrap();
    // Each replica is given as whether it leads, and how many primaries it knows.
    let layouts: [&[(u8, u8)]; 4] = [
        &[(1, 12)],
        &[(1, 12), (0, 12)],
        &[(1, 5), (1, 4), (1, 3)],
        &[(1, 7), (0, 7), (1, 5), (0, 5)],
    ];
    let mut tests = Vec::new();
    for (title, metric) in [
        ("Primaries", "lapstrake_primaries"),
        ("Failing", "lapstrake_failing_primaries"),
        ("Undecodable", "lapstrake_undecodable_objects"),
    ] {
        let mut panels = dashboard["panels"].as_array().unwrap().iter();
        let panel = panels.find(|panel| panel["title"] == title).unwrap();
        let query = panel["targets"][0]["expr"].as_str().unwrap();
        let query = query.replace("$job", ".*").replace("$controller", ".*");
        for replicas in layouts {
            let mut input = Vec::new();
            for (index, (leads, count)) in replicas.iter().enumerate() {
                let target = format!("job=\"j\",instance=\"{index}\"");
                let leader = format!("lapstrake_leader{{{target},operator=\"o\"}}");
                input.push(json!({"series": leader, "values": leads.to_string()}));
                let series = format!("{metric}{{{target},controller=\"c\"}}");
                input.push(json!({"series": series, "values": count.to_string()}));
            }
            let expected = json!({"expr": query, "exp_samples": [{"labels": "{}", "value": 12}]});
            tests.push(
                json!({"interval": "1m", "input_series": input, "promql_expr_test": [expected]}),
            );
        }
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!({"tests": tests}).to_string()).unwrap();
    promtool(&["test", "rules", file.path().to_str().unwrap()], "").await;
}
