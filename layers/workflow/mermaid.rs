//! Draws a workflow as a Mermaid flowchart.

use std::fmt::Write;

use super::spec::{NodeSpec, Role};

/// Returns the source of a flowchart with a box for each node and an arrow for each dependency.
pub(super) fn draw<K>(nodes: &[NodeSpec<K>]) -> String {
    let mut text = String::from("flowchart TD\n");
    for (index, node) in nodes.iter().enumerate() {
        let name = escape(&node.name);
        let kind = escape(node.kind.as_ref().map_or("untyped", |kind| kind.name()));
        let subtitle = match node.role {
            Role::Write if node.bundle.is_some() => "bundle".into(),
            Role::Write => kind,
            Role::Read => format!("reads {kind}"),
            Role::Step => "step".into(),
            Role::External => "external".into(),
        };
        _ = writeln!(text, "    n{index}[\"{name}<br/>{subtitle}\"]");
        if node.if_installed || !node.only_if.is_empty() || !node.active_if.is_empty() {
            _ = writeln!(text, "    style n{index} stroke-dasharray: 4");
        }
        for edge in &node.after {
            let arrow = if edge.is_optional { "-.->" } else { "-->" };
            _ = writeln!(text, "    n{} {arrow} n{index}", edge.parent.index);
        }
    }
    text
}

/// Escapes text for a Mermaid label, in which punctuation could be read as markup. Mermaid shows
/// an entity such as `#34;` as the character with that code point.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if character.is_alphanumeric() || " -.".contains(character) {
            escaped.push(character);
        } else {
            _ = write!(escaped, "#{};", u32::from(character));
        }
    }
    escaped
}
