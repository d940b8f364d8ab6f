use std::fmt::Write;

use super::graph::{Role, Spec};

pub(super) fn draw<K>(nodes: &[Spec<K>]) -> String {
    let mut text = String::from("flowchart TD\n");
    for (index, node) in nodes.iter().enumerate() {
        let kind = escape(node.kind.as_ref().map_or("untyped", |kind| kind.name()));
        let what = match node.role {
            Role::Write => kind,
            Role::Read => format!("reads {kind}"),
            Role::Step => "step".into(),
            Role::External => "external".into(),
        };
        _ = writeln!(text, "    n{index}[\"{}<br/>{what}\"]", escape(&node.name));
        if node.optional || !node.only_if.is_empty() || !node.active_if.is_empty() {
            _ = writeln!(text, "    style n{index} stroke-dasharray: 4");
        }
        for parent in &node.after {
            _ = writeln!(text, "    n{} --> n{index}", parent.index);
        }
    }
    text
}

/// Mermaid reads markup in a label, and takes `#34;` for the character of that number.
fn escape(text: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || " -.".contains(c);
    text.chars()
        .map(|c| {
            if is_plain(c) {
                c.into()
            } else {
                format!("#{};", u32::from(c))
            }
        })
        .collect()
}
