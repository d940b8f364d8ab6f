//! Generates a Helm chart from the same model as the plain manifests.

mod extras;
mod files;
mod stand_ins;
mod template;
mod values;
mod variants;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write as _,
    path::Path,
};

use serde_json::{Value, json};

use super::Install;
use crate::{error::Error, operator::Operator};
use files::File;
use stand_ins::StandIns;
use template::{Template, go_map, go_string};
use values::Values;
use variants::{Switch, Variant, merge_over};

const CRD: &str = "CustomResourceDefinition";

/// Writes the chart of `operator` into `folder`. `install` and the operator's settings give the
/// defaults of the values, and fix whatever has no value.
pub(super) fn write_chart(
    operator: &Operator,
    install: &Install,
    folder: &Path,
) -> Result<(), Error> {
    let inputs = operator.manifest_inputs(install)?;
    let values = Values::new(&inputs, &inputs.workload()?);
    let chart = Chart {
        operator,
        install,
        stand_ins: StandIns::new(),
        switches: Switch::of_values(operator, install),
    };
    let is_namespaced_role = |kind: &str| matches!(kind, "Role" | "RoleBinding");
    let crds = chart.objects(|kind| kind == CRD)?;
    let files = [
        ("Chart.yaml", describe(inputs.name, &install.image)),
        ("values.schema.json", values.schema()),
        ("values.yaml", values.yaml),
        (
            "templates/crds.yaml",
            format!("{{{{- if $.Values.crds.install }}}}\n{crds}{{{{- end }}}}\n"),
        ),
        (
            "templates/operator.yaml",
            chart.objects(|kind| kind != CRD && !is_namespaced_role(kind))?,
        ),
        ("templates/_json.tpl", include_str!("json.tpl").into()),
        ("templates/roles.yaml", chart.roles()?),
        ("templates/extras.yaml", chart.extras()?),
    ];
    files::write_all(folder, &files.map(|(path, body)| File { path, body }))
}

/// Returns `Chart.yaml`. The chart has the version in the image's tag, if that is a semantic version.
fn describe(name: &str, image: &str) -> String {
    let (_, tag, _) = values::split_image(image);
    let version = tag.trim_start_matches('v').parse();
    let version = version.unwrap_or(semver::Version::new(0, 1, 0)).to_string();
    let mut text = String::new();
    for (field, value) in [
        ("apiVersion", "v2"),
        ("name", name),
        ("description", &format!("Installs the operator {name}.")),
        ("version", &version),
        ("appVersion", tag),
    ] {
        Template::Fixed(value.into()).write_field(field, &mut text);
    }
    text
}

/// What the templates of a chart are made from.
struct Chart<'a> {
    operator: &'a Operator,
    install: &'a Install,
    stand_ins: StandIns,
    switches: Vec<Switch>,
}

impl Chart<'_> {
    fn variant(&self, namespace: &str, on: &[Switch]) -> Variant {
        Variant::new(self.operator, self.install, &self.stand_ins, namespace, on)
    }

    /// Returns the template of those objects of the manifests whose kinds `is_wanted` accepts.
    fn objects(&self, is_wanted: impl Fn(&str) -> bool) -> Result<String, Error> {
        let merged = merge_over(&self.switches, &mut |on| {
            let Variant { operator, install } = self.variant("", on);
            let mut objects = operator.manifest_inputs(&install)?.objects()?;
            objects.retain(|object| object["kind"].as_str().is_some_and(&is_wanted));
            Ok(self.documents(&objects))
        })?;
        let mut text = String::new();
        merged.write_documents(&mut text);
        Ok(text)
    }

    /// Returns a map of the templates of `objects`, with keys that are the same in every variant.
    fn documents(&self, objects: &[Value]) -> Template {
        let mut documents = BTreeMap::new();
        for object in objects {
            let key = format!("{} {}", object["kind"], object["metadata"]["name"]);
            documents.insert(key, self.document(object));
        }
        Template::Map(documents)
    }

    /// Returns the template of one object of the manifests, in which the values take effect.
    fn document(&self, object: &Value) -> Template {
        let mut template = self.labelled(object, "");
        match object["kind"].as_str().unwrap_or_default() {
            "Deployment" | "StatefulSet" => values::apply_to_workload(&mut template, object),
            "ServiceAccount" => {
                let annotations = Template::unless_empty("$.Values.serviceAccountAnnotations");
                template.set(&["metadata", "annotations"], annotations);
            }
            CRD => {
                let mut kept = template.clone();
                let path = ["metadata", "annotations", "helm.sh/resource-policy"];
                kept.set(&path, Template::Fixed("keep".into()));
                template = Template::either("$.Values.crds.keep", kept, template);
            }
            _ => {}
        }
        template
    }

    /// Returns the template of `object`, with the labels in the pipelines `more` and in the value
    /// `labels` added to its own.
    fn labelled(&self, object: &Value, more: &str) -> Template {
        let labels = match &object["metadata"]["labels"] {
            Value::Null => Template::unless_empty("$.Values.labels"),
            own => Template::Computed(format!("merge {} {more} $.Values.labels", go_map(own))),
        };
        let mut template = self.stand_ins.template(object);
        template.set(&["metadata", "labels"], labels);
        template
    }

    /// Returns the template of the Roles and their bindings, which loops over their namespaces.
    ///
    /// A namespace has one Role for all that the operator does there. It may at once be the release's
    /// own, a watched one, and one that the program or a flag names.
    fn roles(&self) -> Result<String, Error> {
        let named = self.named_namespaces()?;
        let mut text = String::new();
        let quoted: Vec<String> = named.iter().map(|name| go_string(name)).collect();
        let own_and_named = format!("(list $.Release.Namespace {})", quoted.join(" "));
        let all = format!("concat {own_and_named} (default list $.Values.watchNamespaces) | uniq");
        _ = writeln!(text, "{{{{- range $namespace := {all} }}}}");
        let mut merged = self.role_in(&self.stand_ins.current)?;
        for name in &named {
            let condition = format!("eq $namespace {}", go_string(name));
            merged = Template::either(&condition, self.role_in(name)?, merged);
        }
        merged.write_documents(&mut text);
        text.push_str("{{- end }}\n");
        Ok(text)
    }

    /// Returns the namespaces that get a Role in some variant, and that no value chooses.
    fn named_namespaces(&self) -> Result<BTreeSet<String>, Error> {
        let mut named = BTreeSet::new();
        merge_over(&self.switches, &mut |on| {
            let Variant { operator, install } = self.variant("", on);
            let needs = operator.manifest_inputs(&install)?.needs;
            named.extend(needs.rules(&install.own_namespace).into_keys().flatten());
            Ok(Template::Absent)
        })?;
        named.remove(&self.stand_ins.own);
        named.remove(&self.stand_ins.watched);
        Ok(named)
    }

    /// Returns the documents of the Role and the RoleBinding in `namespace`.
    fn role_in(&self, namespace: &str) -> Result<Template, Error> {
        let plain = self.variant("", &[]);
        let plain = plain.operator.manifest_inputs(&plain.install)?;
        let of_namespace = [Switch::IsOwnNamespace, Switch::IsWatchedNamespace];
        merge_over(&[&of_namespace, &self.switches[..]].concat(), &mut |on| {
            let Variant { operator, install } = self.variant(namespace, on);
            let needs = operator.manifest_inputs(&install)?.needs;
            let all_rules = needs.rules(&install.own_namespace);
            Ok(match all_rules.get(&Some(namespace.into())) {
                Some(rules) => {
                    self.documents(&plain.role_and_binding(Some(&self.stand_ins.current), rules))
                }
                None => self.documents(&[]),
            })
        })
    }

    /// Returns the template of the objects that the plain manifests do not have.
    fn extras(&self) -> Result<String, Error> {
        let Variant { operator, install } = self.variant("", &[]);
        let inputs = operator.manifest_inputs(&install)?;
        let mut documents = Vec::new();
        for role in inputs.crds.iter().flat_map(|crd| inputs.user_roles(crd)) {
            let label = go_map(&json!({role.aggregation: "true"}));
            let more = format!("(ternary {label} dict $.Values.userRoles.aggregate)");
            let template = self.labelled(&role.object, &more);
            documents.push(template.only_if("$.Values.userRoles.create"));
        }
        let budget = self.labelled(&inputs.disruption_budget(), "");
        documents.push(budget.only_if("$.Values.podDisruptionBudget.create"));
        if extras::serves_metrics(&inputs.workload()?) {
            for (object, switch) in [
                (inputs.metrics_service(), "serviceMonitor"),
                (inputs.service_monitor(), "serviceMonitor"),
                (inputs.prometheus_rule()?, "alerts"),
            ] {
                let template = self.labelled(&object, "$.Values.metrics.labels");
                documents.push(template.only_if(&format!("$.Values.metrics.{switch}")));
            }
        }
        let mut text = String::new();
        for document in documents {
            document.write_document(&mut text);
        }
        Ok(text)
    }
}
