//! Tests of the comparison of schemas. The cluster tests compare `admit` with a real API server.

use serde_json::{Value, json};

use super::{Schema, Severity, diff, text::Patterns};

fn with_field(field: &Value) -> Value {
    json!({"type": "object", "properties": {"spec": {"type": "object", "properties": {"x": field}}}})
}

/// Parses one case on each line: the old schema of `spec.x`, the new one, and what is said.
fn cases(table: &str) -> impl Iterator<Item = (Value, Value, &str)> {
    table.trim().lines().map(|line| {
        let mut columns = line.split(" | ").map(str::trim);
        let mut schema = || with_field(&serde_saphyr::from_str(columns.next().unwrap()).unwrap());
        (schema(), schema(), columns.next().unwrap_or_default())
    })
}

#[test]
fn harmless_changes_are_silent() {
    let table = "
        {type: string, description: a} | {type: string, description: b, title: c, example: d}
        {type: integer} | {type: number}
        {type: string} | {x-kubernetes-int-or-string: true, anyOf: [{type: integer}, {type: string}]}
        {enum: [a]} | {enum: [b, a]}
        {enum: [a], pattern: a, format: date, maxLength: 1} | {}
        {minimum: 1, maximum: 5, exclusiveMaximum: true} | {minimum: 0, maximum: 5}
        {} | {minLength: 0, nullable: true}
        {format: uint32} | {format: uint64}
        {multipleOf: 4} | {multipleOf: 2}
        {required: [a], properties: {a: {}}} | {properties: {a: {}, b: {maxLength: 1}}}
        {properties: {a: {}}} | {x-kubernetes-preserve-unknown-fields: true}
        {properties: {a: {type: string}}} | {additionalProperties: {type: string}}
        {type: array} | {type: array, x-kubernetes-list-type: atomic}
        {oneOf: [{required: [a]}]} | {oneOf: [{required: [a]}, {required: [b]}]}
        {x-kubernetes-validations: [{rule: a}, {rule: b}]} | {x-kubernetes-validations: [{rule: b, message: m}]}";
    for (old, new, _) in cases(table) {
        assert_eq!(diff(&old, &new), [], "{old} to {new}");
    }
}

#[test]
fn each_tightening_is_one_warning_with_its_path() {
    let table = r#"
        {type: string, maxLength: 2} | {type: integer, minimum: 1} | `spec.x` changes its type from string to integer
        {type: number} | {type: integer} | `spec.x` changes its type from number to integer
        {} | {format: date-time} | `spec.x` must now fit the format `date-time`
        {format: int64} | {format: int32} | `spec.x` must now fit the format `int32`
        {properties: {a: {}}} | {properties: {a: {}}, required: [a]} | `spec.x.a` is now required
        {} | {enum: [a]} | `spec.x` is now limited to ["a"]
        {enum: [a, b]} | {enum: [a, c]} | `spec.x` no longer allows ["b"]
        {minimum: 1} | {minimum: 2} | `spec.x` gets a stricter minimum of 2
        {maximum: 5} | {maximum: 5, exclusiveMaximum: true} | `spec.x` gets a stricter maximum of 5 (exclusive)
        {items: {}} | {items: {maxLength: 3}} | `spec.x[*]` gets a stricter maxLength of 3
        {additionalProperties: {}} | {additionalProperties: {minItems: 1}} | `spec.x.*` gets a stricter minItems of 1
        {multipleOf: 2} | {multipleOf: 4} | `spec.x` must now be a multiple of 4
        {pattern: a} | {pattern: b} | `spec.x` must now fit the pattern `b`
        {nullable: true} | {} | `spec.x` can no longer be null
        {} | {default: 1} | `spec.x` gets the default 1, in existing objects too
        {default: 1} | {default: 2} | `spec.x` changes its default from 1 to 2
        {default: 1} | {} | `spec.x` loses its default 1
        {} | {x-kubernetes-list-type: set} | `spec.x` changes its list type from atomic to set, so applies merge it differently
        {x-kubernetes-list-map-keys: [a]} | {x-kubernetes-list-map-keys: [b]} | `spec.x` changes its list keys from ["a"] to ["b"]
        {x-kubernetes-preserve-unknown-fields: true} | {} | `spec.x` no longer preserves unknown fields
        {properties: {a: {properties: {b: {}}}}} | {} | `spec.x.a` is removed, so the API server will prune it
        {additionalProperties: {}} | {} | `spec.x.*` is removed, so the API server will prune it
        {} | {not: {enum: [a]}} | `spec.x` must satisfy a new `not`"#;
    for (old, new, said) in cases(table) {
        assert_eq!(diff(&old, &new), [(Severity::Warning, said.into())]);
        assert_eq!(diff(&new, &new), []);
    }
}

#[test]
fn a_new_cel_rule_is_quoted_and_not_judged() {
    let ruled = json!({"x-kubernetes-validations": [{"rule": "self ==\n  oldSelf"}]});
    let said = "`spec.x` has the new CEL rule `self == oldSelf`, which this check cannot evaluate";
    assert_eq!(
        diff(&with_field(&json!({})), &with_field(&ruled)),
        [(Severity::Unjudged, said.into())]
    );
}

#[test]
fn a_new_limit_on_the_name_is_a_tightening() {
    let name = json!({"name": {"type": "string", "maxLength": 9}});
    let new = json!({"properties": {"metadata": {"type": "object", "properties": name}}});
    let said = "`metadata.name` gets a stricter maxLength of 9";
    assert_eq!(diff(&json!({}), &new), [(Severity::Warning, said.into())]);
    assert_eq!(diff(&new, &json!({})), []);
}

#[test]
fn a_removed_field_that_holds_only_its_default_is_no_loss() {
    let old = Schema::new(with_field(&json!({"type": "integer", "default": 1})));
    let new = Schema::new(json!({"properties": {"spec": {"type": "object"}}}));
    assert_eq!(new.admit(&mut json!({"spec": {"x": 1}}), &old), []);
    assert_eq!(new.admit(&mut json!({"spec": {"x": 2}}), &old).len(), 1);
}

#[test]
fn a_pattern_is_read_as_go_reads_it_or_not_at_all() {
    let patterns = Patterns::default();
    assert_eq!(patterns.matches(r"^[\w.]+$", "a_1."), Some(true));
    assert_eq!(patterns.matches(r"^\w$", "é"), Some(false));
    assert_eq!(patterns.matches(r"^[a&&[]+$", "&["), Some(true));
    assert_eq!(patterns.matches(r"\Qa.\E", "a."), None);
}
