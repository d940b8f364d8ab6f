//! Defines a chart's values: their defaults, their schema, and the fields of the workload that they set.

use std::fmt::Write as _;

use serde_json::{Map, Value, json};

use super::template::{Template, go_map};
use crate::deploy::manifests::ManifestInputs;

const POD: &str = "/spec/template/spec";
const CONTAINER: &str = "/spec/template/spec/containers/0";

/// A value that is copied into one field of the workload, unless it is empty.
struct Copied {
    name: &'static str,
    /// The JSON type of the value.
    sort: &'static str,
    /// The JSON pointer of the object that has the field, and the field's name.
    parent: &'static str,
    field: &'static str,
}

const fn copied(name: &'static str, sort: &'static str, parent: &'static str) -> Copied {
    Copied {
        name,
        sort,
        parent,
        field: name,
    }
}

const COPIED: [Copied; 10] = [
    copied("imagePullSecrets", "array", POD),
    copied("resources", "object", CONTAINER),
    copied("nodeSelector", "object", POD),
    copied("tolerations", "array", POD),
    copied("affinity", "object", POD),
    copied("topologySpreadConstraints", "array", POD),
    copied("priorityClassName", "string", POD),
    copied("securityContext", "object", CONTAINER),
    Copied {
        field: "securityContext",
        ..copied("podSecurityContext", "object", POD)
    },
    Copied {
        field: "annotations",
        ..copied("podAnnotations", "object", "/spec/template/metadata")
    },
];

/// The two files that describe the values, as they are built up.
#[derive(Default)]
pub(super) struct Values {
    pub(super) yaml: String,
    schemas: Map<String, Value>,
}

impl Values {
    /// Defines the values, with defaults that give the manifests of `inputs`, whose `workload` is given.
    pub(super) fn new(inputs: &ManifestInputs<'_>, workload: &Value) -> Self {
        let mut values = Self::default();
        values.add_workload(inputs, workload);

        let label = json!({"type": "string", "pattern": "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"});
        values.add(
            "watchNamespaces",
            "The namespaces to watch, each of which gets a Role. With none, the program decides.",
            json!(inputs.settings.namespace_names()),
            json!({"type": "array", "items": label}),
        );
        let texts = json!({"type": "object", "additionalProperties": {"type": "string"}});
        for (name, about) in [
            ("labels", "More labels for every object, and for the pods."),
            ("podLabels", "More labels for the pods."),
            (
                "serviceAccountAnnotations",
                "Annotations for the ServiceAccount.",
            ),
        ] {
            values.add(name, about, json!({}), texts.clone());
        }
        values.add_group(
            "crds",
            "Without `keep`, uninstalling deletes the CRDs, and so every custom resource.",
            json!({"install": true, "keep": true}),
        );
        values.add_group(
            "userRoles",
            "ClusterRoles to view and to edit each kind. `aggregate` adds them to view, edit and admin.",
            json!({"create": true, "aggregate": true}),
        );
        values.add_group(
            "podDisruptionBudget",
            "Lets the drain of nodes evict only one pod at a time.",
            json!({"create": false}),
        );
        #[cfg(feature = "webhook")]
        if !inputs.operator.webhooks.is_empty() {
            values.add_group(
                "webhooks",
                "Whether cert-manager makes the certificate, instead of the operator itself.",
                json!({"certManager": inputs.install.cert_manager}),
            );
        }
        if super::extras::serves_metrics(workload) {
            values.add_group(
                "metrics",
                "Objects for the Prometheus Operator, and the labels by which it selects them.",
                json!({"serviceMonitor": false, "alerts": false, "labels": {}}),
            );
        }
        values
    }

    fn add_workload(&mut self, inputs: &ManifestInputs<'_>, workload: &Value) {
        let (repository, tag, digest) = split_image(&inputs.install.image);
        self.add_group(
            "image",
            "The operator's image. Any of these but the repository may be empty.",
            json!({"repository": repository, "tag": tag, "digest": digest, "pullPolicy": ""}),
        );
        if inputs.install.shards.is_none() {
            self.add(
                "replicas",
                "More than one turns leader election on, unless the replicas balance.",
                inputs.install.replicas.into(),
                json!({"type": "integer", "minimum": 0}),
            );
        }
        let variable = json!({
            "type": "object",
            "required": ["name"],
            "properties": {"name": {"type": "string"}, "value": {"type": "string"}},
        });
        self.add(
            "env",
            "The container's environment variables, as in a pod's spec.",
            inputs.given_env().into(),
            json!({"type": "array", "items": variable}),
        );
        for value in COPIED {
            let default = workload.pointer(&format!("{}/{}", value.parent, value.field));
            let default = default.cloned().unwrap_or(match value.sort {
                "array" => json!([]),
                "object" => json!({}),
                _ => json!(""),
            });
            let owner = if value.parent == CONTAINER {
                "container"
            } else {
                "pod"
            };
            let about = format!("The {owner}'s `{}`.", value.field);
            self.add(value.name, &about, default, json!({"type": value.sort}));
        }
    }

    fn add(&mut self, name: &str, about: &str, default: Value, mut schema: Value) {
        _ = writeln!(self.yaml, "\n# {about}");
        Template::of(&default, &|_| None).write_field(name, &mut self.yaml);
        schema["description"] = about.into();
        self.schemas.insert(name.into(), schema);
    }

    /// Adds a map of switches, strings and labels, each of which must keep the type of its default.
    fn add_group(&mut self, name: &str, about: &str, default: Value) {
        let mut schemas = Map::new();
        for (name, member) in default.as_object().into_iter().flatten() {
            let schema = match member {
                Value::Bool(_) => json!({"type": "boolean"}),
                Value::String(_) => json!({"type": "string"}),
                _ => json!({"type": "object", "additionalProperties": {"type": "string"}}),
            };
            schemas.insert(name.clone(), schema);
        }
        self.add(name, about, default, closed_object(schemas));
    }

    /// Returns the JSON schema of the values, which refuses a misspelt name.
    pub(super) fn schema(&self) -> String {
        let mut schemas = self.schemas.clone();
        // A parent chart passes `global` to each of its dependencies, and may switch them by `enabled`.
        schemas.insert("global".into(), json!({"type": "object"}));
        schemas.insert("enabled".into(), json!({"type": "boolean"}));
        let mut schema = closed_object(schemas);
        schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
        format!("{schema:#}")
    }
}

fn closed_object(properties: Map<String, Value>) -> Value {
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

/// Splits an image's name into its repository, its tag and its digest. A missing part is empty.
pub(super) fn split_image(image: &str) -> (&str, &str, &str) {
    let (name, digest) = image.split_once('@').unwrap_or((image, ""));
    match name.rsplit_once(':') {
        // A colon before a slash is that of the registry's port.
        Some((repository, tag)) if !tag.contains('/') => (repository, tag, digest),
        _ => (name, "", digest),
    }
}

/// Makes the fields of `template` follow the values. `workload` is what the template was made from, and
/// must have none of the user's environment variables.
pub(super) fn apply_to_workload(template: &mut Template, workload: &Value) {
    let mut set = |parent: &str, field: &str, value: Template| {
        let path: Vec<&str> = parent.split('/').skip(1).chain([field]).collect();
        template.set(&path, value);
    };
    for Copied {
        name,
        parent,
        field,
        ..
    } in COPIED
    {
        set(
            parent,
            field,
            Template::unless_empty(&format!("$.Values.{name}")),
        );
    }
    if workload["kind"] == "Deployment" {
        set(
            "/spec",
            "replicas",
            Template::Computed("int $.Values.replicas".into()),
        );
    }
    let tagged = r#"list $.Values.image.repository $.Values.image.tag | compact | join ":""#;
    let image = format!(r#"list ({tagged}) $.Values.image.digest | compact | join "@""#);
    set(CONTAINER, "image", Template::Computed(image));
    set(
        CONTAINER,
        "imagePullPolicy",
        Template::unless_empty("$.Values.image.pullPolicy"),
    );

    let env = match workload.pointer(&format!("{CONTAINER}/env")) {
        Some(own) => {
            let own = go_map(&json!({"env": own}));
            Template::Computed(format!("concat (default list $.Values.env) {own}.env"))
        }
        None => Template::unless_empty("$.Values.env"),
    };
    set(CONTAINER, "env", env);

    let own = go_map(&workload["spec"]["template"]["metadata"]["labels"]);
    let labels = format!("merge {own} $.Values.podLabels $.Values.labels");
    set(
        "/spec/template/metadata",
        "labels",
        Template::Computed(labels),
    );
}
