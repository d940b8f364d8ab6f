//! The Helm chart, as Helm itself renders and installs it.

use std::{collections::BTreeMap, path::Path, process::Stdio};

use k8s_openapi::api::{
    admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
    core::v1::Pod,
};
use lapstrake::{Cli, Install};
use tempfile::TempDir;
use tokio::process::Command;

use crate::{
    examples::{example, finish},
    support::*,
};

/// The values that leave out what the plain manifests do not have.
const PLAIN: &str = "crds.keep=false,userRoles.create=false";

/// A chart in a folder of its own, which is also Helm's home.
struct Chart(TempDir);

impl Chart {
    async fn of_example(name: &str, flags: &str) -> Self {
        let chart = Self(tempfile::tempdir().unwrap());
        let line = format!("manifests {flags} --helm {}", chart.path());
        output_of(example(name), &line).await.unwrap();
        chart
    }

    fn path(&self) -> String {
        self.0.path().join("chart").display().to_string()
    }

    /// Runs Helm, with no cluster unless `line` names one.
    async fn helm(&self, line: &str) -> Result<String, String> {
        let mut helm = Command::new("helm");
        helm.env_clear().env("HOME", self.0.path());
        helm.env("PATH", std::env::var_os("PATH").unwrap());
        helm.env("KUBECONFIG", self.0.path().join("none"));
        output_of(helm, &line.replace("CHART", &self.path())).await
    }

    async fn render(&self, namespace: &str, values: &Value, more: &str) -> Result<Objects, String> {
        let file = self.0.path().join("values.json");
        std::fs::write(&file, values.to_string()).unwrap();
        let line = format!(
            "template r CHART -n {namespace} -f {} {more}",
            file.display()
        );
        Ok(objects(&self.helm(&line).await?))
    }
}

async fn output_of(mut command: Command, line: &str) -> Result<String, String> {
    command.args(line.split_whitespace());
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let (success, out, log) = finish(command.spawn().expect("install Helm")).await;
    if success { Ok(out) } else { Err(out + &log) }
}

/// Objects by their kind, namespace and name.
type Objects = BTreeMap<String, Value>;

fn objects(yaml: &str) -> Objects {
    let mut objects = Objects::new();
    for object in documents(yaml).into_iter().filter(Value::is_object) {
        let key = ["/kind", "/metadata/namespace", "/metadata/name"]
            .map(|field| object.pointer(field).and_then(Value::as_str).unwrap_or("-"))
            .join(" ");
        assert_eq!(objects.insert(key, object), None);
    }
    objects
}

#[track_caller]
fn assert_same(rendered: &Objects, expected: &Objects, case: &str) {
    assert_eq!(
        Vec::from_iter(rendered.keys()),
        Vec::from_iter(expected.keys()),
        "{case}"
    );
    for (key, object) in expected {
        let difference = json_patch::diff(object, &rendered[key]);
        assert!(difference.is_empty(), "{case}: {key}: {difference}");
    }
}

#[tokio::test]
#[ignore = "needs Helm"]
async fn a_chart_passes_lint_and_gives_the_manifests_for_each_combination_of_values() {
    for (name, fixed) in [
        ("webpage", ""),
        ("webpage", "--lease-namespace locks --selector a=b"),
        ("webpage", "--shards 3"),
        ("versions", ""),
        ("versions", "--balance --name other"),
    ] {
        let fixed = format!("--image registry:5000/i:1.2.3 --env A=$(B) {fixed}");
        let chart = Chart::of_example(name, &fixed).await;
        chart.helm("lint --strict CHART").await.unwrap();
        let mut switches = vec![(json!({}), "")];
        if !fixed.contains("shards") {
            switches.push((json!({"replicas": 3}), "--replicas 3"));
        }
        if name == "versions" {
            switches.push((json!({"webhooks": {"certManager": true}}), "--cert-manager"));
        }
        for (mut values, flags) in switches {
            for (own, watched) in [
                ("home", &[][..]),
                ("home", &["b", "123"]),
                ("home", &["home", "locks"]),
                ("locks", &["on"]),
            ] {
                values["watchNamespaces"] = json!(watched);
                let watched = watched.join(",");
                let line = format!(
                    "manifests {fixed} {flags} --own-namespace {own} --namespace={watched}"
                );
                let expected = objects(&output_of(example(name), &line).await.unwrap());
                let rendered = chart.render(own, &values, &format!("--set {PLAIN}")).await;
                assert_same(&rendered.unwrap(), &expected, &line);
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs Helm"]
async fn each_value_reaches_its_field_and_a_misspelt_one_is_refused() {
    let chart = Chart::of_example("webpage", "--image i").await;
    let pod = json!({
        "nodeSelector": {"disk": "true"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"nodeAffinity": {}},
        "topologySpreadConstraints": [{"maxSkew": 1}],
        "priorityClassName": "high",
        "imagePullSecrets": [{"name": "pull"}],
    });
    let mut values = json!({
        "image": {"repository": "r", "tag": "1.10", "digest": "sha256:0", "pullPolicy": "Always"},
        "resources": {"limits": {"memory": "1Gi"}},
        "env": [{"name": "A", "value": "{{ b }}: c"}],
        "labels": {"team": "a", "app.kubernetes.io/name": "taken"},
        "podLabels": {"tier": "b"},
        "podAnnotations": {"note": "c"},
        "serviceAccountAnnotations": {"role": "d"},
        "podDisruptionBudget": {"create": true},
        "metrics": {"serviceMonitor": true, "alerts": true, "labels": {"release": "e"}},
    });
    json_patch::merge(&mut values, &pod);
    let all = chart.render("home", &values, "").await.unwrap();
    for (key, object) in &all {
        assert_eq!(object["metadata"]["labels"]["team"], "a", "{key}");
    }
    let template = &all["Deployment home webpage"]["spec"]["template"];
    for (field, value) in pod.as_object().unwrap() {
        assert_eq!(template["spec"][field], *value);
    }
    let labels = json!({"app.kubernetes.io/name": "webpage", "team": "a", "tier": "b"});
    assert_eq!(
        template["metadata"],
        json!({"labels": labels, "annotations": {"note": "c"}})
    );
    let container = &template["spec"]["containers"][0];
    assert_eq!(container["image"], "r:1.10@sha256:0");
    assert_eq!(container["imagePullPolicy"], "Always");
    assert_eq!(container["env"], values["env"]);
    assert_eq!(container["resources"]["limits"]["memory"], "1Gi");
    let account = &all["ServiceAccount home webpage"];
    assert_eq!(account["metadata"]["annotations"]["role"], "d");
    assert_eq!(
        all["PodDisruptionBudget home webpage"]["spec"]["maxUnavailable"],
        1
    );
    let monitor = &all["ServiceMonitor home webpage"];
    assert_eq!(monitor["metadata"]["labels"]["release"], "e");
    let port = &all["Service home webpage-metrics"]["spec"]["ports"][0];
    assert_eq!(port["name"], monitor["spec"]["endpoints"][0]["port"]);
    assert_eq!(port["targetPort"], container["ports"][0]["name"]);
    assert_alerts_are_for_this_release(&all["PrometheusRule home webpage"], chart.0.path()).await;

    let without = chart
        .render("home", &json!({"crds": {"install": false}}), "")
        .await;
    assert!(!without.unwrap().keys().any(|key| key.starts_with("Custom")));
    for (values, cause) in [
        (json!({"replicaCount": 2}), "replicaCount"),
        (json!({"image": {"tag": 1.10}}), "tag"),
        (json!({"watchNamespaces": ["a,b"]}), "watchNamespaces"),
    ] {
        let error = chart.render("home", &values, "").await.unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

async fn assert_alerts_are_for_this_release(rule: &Value, folder: &Path) {
    std::fs::write(folder.join("rules.json"), rule["spec"].to_string()).unwrap();
    let mut series = Vec::new();
    for namespace in ["home", "other"] {
        let target = format!(r#"{{job="webpage-metrics",namespace="{namespace}",instance="a"}}"#);
        series.push(json!({"series": format!("up{target}"), "values": "1x20 stale"}));
        series.push(json!({"series": format!("lapstrake_leader{target}"), "values": "0x20 stale"}));
    }
    let checks = [("10m", "OperatorHasNoLeader"), ("40m", "OperatorAbsent")].map(|(at, alert)| {
        let labels = format!(r#"{{alertname="{alert}",namespace="home"}}"#);
        let firing = r#"count by (alertname, namespace) (ALERTS{alertstate="firing"})"#;
        json!({"expr": firing, "eval_time": at, "exp_samples": [{"labels": labels, "value": 1}]})
    });
    let test = json!({"interval": "1m", "input_series": series, "promql_expr_test": checks});
    let file = folder.join("test.json");
    let tests = json!({"rule_files": ["rules.json"], "tests": [test]});
    std::fs::write(&file, tests.to_string()).unwrap();
    let line = format!("test rules {}", file.display());
    output_of(Command::new("promtool"), &line).await.unwrap();
}

const AWKWARD: &str =
    "{{ fail \"run\" }} {{{ }}}} <no value>\n---\n# \\u007b \u{85}\u{7f}\u{2028}é😀: $.Values";

fn awkward(client: Client) -> Result<Operator> {
    let mut crd = open_crd("awkward.example.com", "Thing", &["v1"]);
    let words = [
        "on",
        "No",
        "1e3",
        "0o7",
        "~",
        "",
        "2001-01-01",
        "<<",
        AWKWARD,
    ];
    let mut properties = serde_json::Map::new();
    for word in words {
        properties.insert(word.into(), json!({"type": "string", "description": word}));
    }
    // Helm's own YAML library reads this key as a merge, however it is quoted.
    properties.remove("<<");
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"] = properties.into();
    // The Events of a cluster-scoped primary need a Role in `default`.
    let controller = Controller::<Globe>::new("awkward", client)
        .namespaces(["fixed"])
        .owns::<ConfigMap>()
        .uses(Right::events())
        .uses(Right::of::<Pod>(&["get"]).in_own_namespace());
    let pipeline = controller.build(ServiceBuilder::new(), no_handler)?;
    Ok(pipeline.into_operator().crd(typed(crd)))
}

#[tokio::test]
#[ignore = "needs Helm"]
async fn text_stays_text_and_a_namespace_with_several_uses_gets_one_role() {
    let chart = Chart(tempfile::tempdir().unwrap());
    let variable = format!("A={AWKWARD}");
    let args = [
        "",
        "manifests",
        "--image=i",
        "--env",
        &variable,
        "--helm",
        &chart.path(),
    ];
    assert_eq!(
        Cli::parse_from(args).execute(awkward).await,
        ExitCode::SUCCESS
    );
    let client = World::new().await.client();
    for (own, watched) in [("a", ""), ("default", ""), ("fixed", ""), ("a", "default")] {
        let mut install = Install::new("i");
        install.own_namespace = own.into();
        let operator = awkward(client.clone()).unwrap();
        let operator = operator.settings(flags(&format!("--namespace={watched}")));
        let expected = objects(&operator.manifests(&install).unwrap());
        let watched = Vec::from_iter(watched.split_terminator(','));
        let values = json!({"watchNamespaces": watched, "env": []});
        let rendered = chart.render(own, &values, &format!("--set {PLAIN}")).await;
        assert_same(&rendered.unwrap(), &expected, &format!("{own} {watched:?}"));
    }
    let rendered = chart.render("a", &json!({}), "").await.unwrap();
    let pod = &rendered["Deployment a awkward"]["spec"]["template"]["spec"];
    assert_eq!(
        pod["containers"][0]["env"][0]["value"],
        AWKWARD.replace('$', "$$")
    );
}

#[tokio::test]
async fn a_chart_is_written_again_but_never_over_a_person_s_work() {
    let chart = Chart::of_example("webpage", "--image i:1.0.0").await;
    let path = |name: &str| Path::new(&chart.path()).join(name);
    let read = |name: &str| std::fs::read_to_string(path(name)).unwrap();
    let write = async |version: &str| {
        let line = format!("manifests --image i:{version} --helm {}", chart.path());
        output_of(example("webpage"), &line).await
    };
    let templates = || ["roles", "operator"].map(|name| read(&format!("templates/{name}.yaml")));
    let before = templates();
    std::fs::write(path("templates/mine.yaml"), "mine").unwrap();
    std::fs::write(
        path("values.yaml"),
        read("values.yaml").replace('\n', "\r\n"),
    )
    .unwrap();
    write("v2.0.0").await.unwrap();
    assert!(read("Chart.yaml").contains("\nversion: \"2.0.0\""));
    assert_eq!(read("templates/mine.yaml"), "mine");
    assert_eq!(templates(), before);

    let edited = read("values.yaml").replace("replicas: 1", "replicas: 2");
    std::fs::write(path("values.yaml"), &edited).unwrap();
    let error = write("3.0.0").await.unwrap_err();
    assert!(error.contains("values.yaml: it has been edited"), "{error}");
    assert_eq!(read("values.yaml"), edited);
    assert!(!read("Chart.yaml").contains("3.0.0"));
}

#[tokio::test]
#[ignore = "needs Helm"]
async fn helm_installs_upgrades_and_uninstalls_and_the_custom_resources_survive() {
    // The charts own their CRDs, and no pod serves their webhooks.
    let plane = ControlPlane::start(&[]).await.unwrap();
    let kubeconfig = plane.kubeconfig().display().to_string();
    let page = documents(include_str!("../../examples/webpage/sample.yaml")).remove(0);
    let site = json!({"apiVersion": "example.com/v1", "kind": "Site", "metadata": {"name": "a"}, "spec": {"replicas": 1}});
    for (name, account, resource) in [("webpage", "webpage", page), ("versions", "sites", site)] {
        let (world, team) = (World::bare(&plane).await, World::bare(&plane).await);
        let (home, team_name) = (world.namespace(), team.namespace());
        let chart = Chart::of_example(name, "--image i").await;
        let helm = async |line: &str| {
            let line = format!("{line} -n {home} --kubeconfig {kubeconfig}");
            chart.helm(&line).await.unwrap();
        };
        let until_check = async |flags: &str, passes: bool| {
            let line =
                format!("check --kubeconfig {kubeconfig} --account {home}/{account} {flags}");
            let check = || async {
                match output_of(example(name), &line).await {
                    result if result.is_ok() == passes => Ok(()),
                    result => Err(format!("{result:?}")),
                }
            };
            eventually(&line, check).await.unwrap();
        };

        helm("install r CHART").await;
        until_check("", true).await;
        let values =
            format!("replicas=2,podDisruptionBudget.create=true,watchNamespaces={{{team_name}}}");
        helm(&format!("upgrade r CHART --set {values}")).await;
        until_check(&format!("--leader-elect --namespace {team_name}"), true).await;
        until_check("", false).await;
        helm("upgrade r CHART --reset-values").await;
        until_check("", true).await;

        if name == "versions" {
            let configuration = format!("sites-webhook.{home}");
            world
                .delete::<MutatingWebhookConfiguration>(&configuration)
                .await;
            world
                .delete::<ValidatingWebhookConfiguration>(&configuration)
                .await;
        }
        let stored = eventually("a write", || team.apply(&resource))
            .await
            .unwrap();
        helm("uninstall r").await;
        assert!(world.find::<Deployment>(account).await.is_none());
        until_check("", false).await;
        assert_eq!(team.apply(&resource).await.unwrap().uid(), stored.uid());
        // A new release takes the kept CRDs over again.
        helm("install r CHART").await;
        helm("uninstall r").await;
    }
}
