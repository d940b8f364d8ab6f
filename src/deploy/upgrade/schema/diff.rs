//! Describes the changes to a schema that can affect existing objects or their writers.
//!
//! No change is a failure by itself, since that depends on the live objects. A change that only
//! allows more is left out, and so is one to a description.

use serde_json::{Value, json};

use super::{
    BOUNDS, EMBEDDED, LIST_KEYS, LIST_TYPE, PRESERVES_UNKNOWN, Path, Severity, elements,
    has_new_rule, rules, schema_of_field, text::is_validated_format, type_of,
};

/// Returns a sentence for each way in which `new` is stricter than `old`, or behaves differently.
pub(in crate::deploy::upgrade) fn diff(old: &Value, new: &Value) -> Vec<(Severity, String)> {
    let mut diff = Diff(Vec::new());
    diff.compare(old, new, &Path::Root);
    diff.0
}

struct Diff(Vec<(Severity, String)>);

impl Diff {
    fn warn(&mut self, path: &Path<'_>, does: &str) {
        self.0
            .push((Severity::Warning, format!("{} {does}", path.general())));
    }

    fn compare(&mut self, old: &Value, new: &Value, path: &Path<'_>) {
        for rule in rules(new).filter(|rule| !rules(old).any(|known| known == *rule)) {
            let fault = path.fault(Severity::Unjudged, &has_new_rule(rule));
            self.0.push((fault.severity, fault.cause));
        }
        match (type_of(old), type_of(new)) {
            (Some("integer"), Some("number"))
            | (Some("integer" | "string"), Some("integer or string"))
            | (_, None) => {}
            (before, Some(after)) if before != Some(after) => {
                // The other keywords of two different types cannot be compared.
                let before = before.unwrap_or("any");
                return self.warn(path, &format!("changes its type from {before} to {after}"));
            }
            _ => {}
        }
        self.compare_values(old, new, path);
        self.compare_limits(old, new, path);
        self.compare_merging(old, new, path);
        self.compare_fields(old, new, path);
        if let Some((old, new)) = old.get("items").zip(new.get("items")) {
            self.compare(old, new, &Path::Item(path, 0));
        }
    }

    fn compare_values(&mut self, old: &Value, new: &Value, path: &Path<'_>) {
        if old["nullable"] == true && new["nullable"] != true {
            self.warn(path, "can no longer be null");
        }
        match (old.get("default"), new.get("default")) {
            (None, Some(after)) => {
                self.warn(
                    path,
                    &format!("gets the default {after}, in existing objects too"),
                );
            }
            (Some(before), None) => self.warn(path, &format!("loses its default {before}")),
            (Some(before), Some(after)) if before != after => {
                self.warn(
                    path,
                    &format!("changes its default from {before} to {after}"),
                );
            }
            _ => {}
        }
        let (before, after) = (elements(old, "enum"), elements(new, "enum"));
        let removed: Vec<&Value> = before.iter().filter(|one| !after.contains(one)).collect();
        if before.is_empty() && !after.is_empty() {
            self.warn(path, &format!("is now limited to {}", json!(after)));
        } else if !after.is_empty() && !removed.is_empty() {
            self.warn(path, &format!("no longer allows {}", json!(removed)));
        }

        // Further alternatives allow more, whereas further parts of an `allOf` allow less.
        let includes = |all: &[Value], some: &[Value]| some.iter().all(|one| all.contains(one));
        for keyword in ["allOf", "anyOf", "oneOf", "not"] {
            let (before, after) = (elements(old, keyword), elements(new, keyword));
            let is_looser = match keyword {
                "not" => new[keyword].is_null() || new[keyword] == old[keyword],
                "allOf" => includes(before, after),
                // This `anyOf` only spells out what `x-kubernetes-int-or-string` means.
                "anyOf" if type_of(new) == Some("integer or string") => true,
                _ => after.is_empty() || !before.is_empty() && includes(after, before),
            };
            if !is_looser {
                self.warn(path, &format!("must satisfy a new `{keyword}`"));
            }
        }
    }

    fn compare_limits(&mut self, old: &Value, new: &Value, path: &Path<'_>) {
        for bound in &BOUNDS {
            if bound.strictness(new) > bound.strictness(old) {
                self.warn(path, &format!("gets a stricter {}", bound.describe(new)));
            }
        }
        if let Some(factor) = new["multipleOf"].as_f64()
            && old["multipleOf"]
                .as_f64()
                .is_none_or(|before| before % factor != 0.0)
        {
            self.warn(path, &format!("must now be a multiple of {factor}"));
        }
        let changed = |keyword| new[keyword].as_str().filter(|after| old[keyword] != *after);
        if let Some(pattern) = changed("pattern") {
            self.warn(path, &format!("must now fit the pattern `{pattern}`"));
        }
        if let Some(format) = changed("format")
            && (is_validated_format(format) || matches!(format, "int32" | "float"))
        {
            self.warn(path, &format!("must now fit the format `{format}`"));
        }
    }

    /// Compares the keywords that tell server-side apply how to merge a list or a map.
    fn compare_merging(&mut self, old: &Value, new: &Value, path: &Path<'_>) {
        for (keyword, what, default) in [
            (LIST_TYPE, "list type", "atomic"),
            ("x-kubernetes-map-type", "map type", "granular"),
        ] {
            let before = old[keyword].as_str().unwrap_or(default);
            let after = new[keyword].as_str().unwrap_or(default);
            if before != after {
                let does = format!(
                    "changes its {what} from {before} to {after}, so applies merge it differently"
                );
                self.warn(path, &does);
            }
        }
        if let Some((before, after)) = old.get(LIST_KEYS).zip(new.get(LIST_KEYS))
            && before != after
        {
            self.warn(
                path,
                &format!("changes its list keys from {before} to {after}"),
            );
        }
    }

    fn compare_fields(&mut self, old: &Value, new: &Value, path: &Path<'_>) {
        const PRUNED: &str = "is removed, so the API server will prune it";
        let preserved = old[PRESERVES_UNKNOWN] == true;
        let preserves = new[PRESERVES_UNKNOWN] == true;
        if preserved && !preserves {
            self.warn(path, "no longer preserves unknown fields");
        }
        if old[EMBEDDED] != true && new[EMBEDDED] == true {
            self.warn(path, "must now be a Kubernetes object");
        }
        for name in elements(new, "required") {
            if !elements(old, "required").contains(name)
                && let Some(name) = name.as_str()
                && new["properties"][name].get("default").is_none()
            {
                self.warn(&Path::Field(path, name), "is now required");
            }
        }

        for (name, before) in old["properties"].as_object().into_iter().flatten() {
            let field = Path::Field(path, name);
            match schema_of_field(new, name) {
                Some(after) => self.compare(before, after, &field),
                None if preserves || path.is_reserved(new, name) || is_name(path, name) => {}
                None => self.warn(&field, PRUNED),
            }
        }
        for (name, after) in new["properties"].as_object().into_iter().flatten() {
            // A new field matters only if objects could already have it.
            let field = Path::Field(path, name);
            match schema_of_field(old, name) {
                _ if old["properties"].get(name).is_some() => {}
                Some(before) => self.compare(before, after, &field),
                None if path.is_reserved(new, name) || is_name(path, name) => {
                    self.compare(&json!({"type": after["type"]}), after, &field);
                }
                None if preserved => self.compare(&json!({PRESERVES_UNKNOWN: true}), after, &field),
                None => {}
            }
        }
        let entry = Path::Entry(path, "*");
        match (schema_of_field(old, "*"), schema_of_field(new, "*")) {
            (Some(before), Some(after)) => self.compare(before, after, &entry),
            (Some(_), None) if !preserves => self.warn(&entry, PRUNED),
            _ => {}
        }
    }
}

/// Returns `true` for the two fields of `metadata` that a schema may restrict. Objects have them
/// whether or not it names them.
fn is_name(parent: &Path<'_>, field: &str) -> bool {
    matches!(parent, Path::Field(Path::Root, "metadata"))
        && matches!(field, "name" | "generateName")
}
