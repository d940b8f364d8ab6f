//! Names that stand in the model of the manifests for namespaces that only Helm will know.

use serde_json::Value;

use super::template::{Template, go_string};

/// Each name is a valid namespace with a random part, so that no text of the user's contains it.
pub(super) struct StandIns {
    /// The namespace of the release.
    pub(super) own: String,
    /// All the namespaces in the value `watchNamespaces`.
    pub(super) watched: String,
    /// The namespace of a Role, in the loop over all namespaces that may need one.
    pub(super) current: String,
}

impl StandIns {
    pub(super) fn new() -> Self {
        let random = fastrand::u64(..);
        Self {
            own: format!("own-{random:x}"),
            watched: format!("watched-{random:x}"),
            current: format!("current-{random:x}"),
        }
    }

    /// Converts `value` to a template that computes whatever has a stand-in in it.
    pub(super) fn template(&self, value: &Value) -> Template {
        Template::of(value, &|part| match part {
            Value::String(text) => self.compute(text),
            Value::Array(items) if *items == [self.watched.as_str()] => {
                Some("$.Values.watchNamespaces".into())
            }
            _ => None,
        })
    }

    /// Returns a pipeline that gives `text` with the real namespaces, or `None` if it names none.
    fn compute(&self, mut text: &str) -> Option<String> {
        let pipelines = [
            (&self.own, "$.Release.Namespace"),
            (&self.watched, r#"(join "," $.Values.watchNamespaces)"#),
            (&self.current, "$namespace"),
        ];
        let mut parts = Vec::new();
        loop {
            let found = pipelines.iter().filter_map(|(name, pipeline)| {
                let (before, after) = text.split_once(name.as_str())?;
                Some((before, *pipeline, after))
            });
            let Some((before, pipeline, after)) = found.min_by_key(|found| found.0.len()) else {
                break;
            };
            if !before.is_empty() {
                parts.push(go_string(before));
            }
            parts.push(pipeline.into());
            text = after;
        }
        if parts.is_empty() {
            return None;
        }
        if !text.is_empty() {
            parts.push(go_string(text));
        }
        Some(format!("print {}", parts.join(" ")))
    }
}
