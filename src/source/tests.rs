//! Tests of the warnings that a source records when one of its settings replaces another.

use k8s_openapi::api::core::v1::Secret;

use super::{Filter, Source};

fn secrets() -> Source<Secret> {
    Source::new()
}

#[track_caller]
fn assert_warns_once(source: &Source<Secret>, parts: &[&str]) {
    let [warning] = source.route.warnings.as_slice() else {
        panic!("expected one warning: {:?}", source.route.warnings);
    };
    assert!(warning.contains("Secret"), "{warning}");
    for part in parts {
        assert!(warning.contains(part), "{warning}");
    }
}

#[test]
fn a_second_field_selector_replaces_the_first_and_warns() {
    let source = secrets().fields("type=a").fields("type!=b");
    assert_eq!(source.route.scope.fields.to_string(), "type!=b");
    assert_warns_once(&source, &["`Source::fields`", "type=a", "commas"]);
}

#[test]
fn one_and_fields_replace_each_other_and_warn() {
    let source = secrets().fields("type=a").one("tls");
    assert_eq!(source.route.scope.fields.to_string(), "metadata.name=tls");
    assert_warns_once(&source, &["`Source::one` replaced", "type=a", "commas"]);

    let source = secrets().one("tls").fields("type=a");
    assert_eq!(source.route.scope.fields.to_string(), "type=a");
    assert_warns_once(&source, &["metadata.name=tls", "commas"]);
}

#[test]
fn a_second_filter_warns() {
    let source = secrets()
        .filter(Filter::labels())
        .filter(Filter::annotations());
    assert_warns_once(&source, &["`Filter::and`", "`Filter::or`"]);
}

#[test]
fn settings_that_lose_nothing_do_not_warn() {
    for source in [
        secrets().fields("type=a").filter(Filter::labels()),
        secrets().labels("a=b").labels("c=d").one("tls"),
        secrets().one("tls").fields("type=a, metadata.name=tls"),
    ] {
        assert_eq!(source.route.warnings, [""; 0]);
    }
}
