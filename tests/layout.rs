//! Checks that the folders of `src/` import one way, so that they can be read in order.
//!
//! The check parses each file, so it sees `use` declarations, paths in expressions and types, and
//! paths inside macro calls. Doc comments may link to anything.

use std::{
    fs,
    path::{Path, PathBuf},
};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// A folder may import only from the folders before it in this list.
const FOLDERS: [&str; 15] = [
    "util",
    "error",
    "object",
    "telemetry",
    "api",
    "cache",
    "queue",
    "source",
    "pass",
    "stack",
    "controller",
    "webhook",
    "operator",
    "deploy",
    "testkit",
];

/// These files only re-export the public API, so they may name anything.
const ROOT_FILES: [&str; 2] = ["lib.rs", "prelude.rs"];

fn src() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

fn rust_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(rust_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

fn is_word(token: Option<&TokenTree>, word: &str) -> bool {
    matches!(token, Some(TokenTree::Ident(ident)) if ident == word)
}

fn is_punctuation(token: Option<&TokenTree>, character: char) -> bool {
    matches!(token, Some(TokenTree::Punct(punct)) if punct.as_char() == character)
}

/// Returns the tokens after a leading `::`, if there is one.
fn after_separator(tokens: &[TokenTree]) -> Option<&[TokenTree]> {
    let has_separator = is_punctuation(tokens.first(), ':') && is_punctuation(tokens.get(1), ':');
    has_separator.then(|| &tokens[2..])
}

/// Follows the rest of a path from a module that is `depth` levels below the crate root, and
/// collects the names that it takes from the crate root.
fn follow(path: &[TokenTree], depth: usize, names: &mut Vec<String>) {
    match path.first() {
        Some(TokenTree::Group(list)) if list.delimiter() == Delimiter::Brace => {
            let items: Vec<TokenTree> = list.stream().into_iter().collect();
            for item in items.split(|token| is_punctuation(Some(token), ',')) {
                follow(item, depth, names);
            }
        }
        first if is_word(first, "super") => match after_separator(&path[1..]) {
            Some(rest) => follow(rest, depth.saturating_sub(1), names),
            None if depth <= 1 => names.push("self".into()),
            None => {}
        },
        Some(name) if depth == 0 => names.push(name.to_string()),
        _ => {}
    }
}

/// Collects every name that `code`, in a module `depth` levels deep, takes from the crate root.
fn names_from_root(code: TokenStream, depth: usize, names: &mut Vec<String>) {
    let tokens: Vec<TokenTree> = code.into_iter().collect();
    for (place, token) in tokens.iter().enumerate() {
        let two_before = place.checked_sub(2).map(|before| &tokens[before]);
        let rest = after_separator(&tokens[place + 1..]);
        match (token, rest) {
            (TokenTree::Group(group), _) => {
                let is_inline_module = is_word(two_before, "mod");
                names_from_root(group.stream(), depth + usize::from(is_inline_module), names);
            }
            (TokenTree::Ident(root), Some(rest)) if root == "crate" || root == "lapstrake" => {
                follow(rest, 0, names);
            }
            (TokenTree::Ident(parent), Some(_)) if parent == "super" => {
                follow(&tokens[place..], depth, names);
            }
            _ => {}
        }
    }
}

/// Returns a message for each import in `code` that breaks the order. `file` is relative to `src/`.
fn violations(file: &Path, code: &str) -> Vec<String> {
    let folder = file.iter().next().unwrap();
    let own_rank = FOLDERS.iter().position(|name| *name == folder).unwrap();
    let depth = file.iter().count() - usize::from(file.ends_with("mod.rs"));
    let mut names = Vec::new();
    names_from_root(code.parse().unwrap(), depth, &mut names);

    let file = file.display();
    let mut messages = Vec::new();
    for name in names {
        match FOLDERS.iter().position(|folder| *folder == name) {
            Some(rank) if rank <= own_rank => {}
            Some(_) => messages.push(format!("{file} imports from the later folder `{name}`")),
            None => messages.push(format!("{file} imports `{name}` through the crate root")),
        }
    }
    messages
}

#[test]
fn every_entry_of_src_has_a_place_in_the_order() {
    let entries = fs::read_dir(src()).unwrap();
    let mut found: Vec<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
    let mut expected = [FOLDERS.as_slice(), &ROOT_FILES].concat();
    found.sort();
    expected.sort();
    assert_eq!(found, expected);
}

#[test]
fn folders_import_only_from_earlier_folders() {
    let mut messages = Vec::new();
    for folder in FOLDERS {
        for file in rust_files(&src().join(folder)) {
            let code = fs::read_to_string(&file).unwrap();
            messages.extend(violations(file.strip_prefix(src()).unwrap(), &code));
        }
    }
    assert!(messages.is_empty(), "{}", messages.join("\n"));
}

#[test]
fn an_upward_import_is_found_however_it_is_written() {
    let expected = ["cache/store.rs imports from the later folder `pass`"];
    for code in [
        "use crate::pass::Context;",
        "use crate::{error::{Error, ErrorKind}, pass::Context};",
        "use super::super::pass::Context;",
        "use super::{Index, super::pass::Context};",
        "use lapstrake::pass::Context;",
        "fn f(_: &crate::pass::Context) {}",
        "fn f() { assert!(crate::pass::is_ready()); }",
        "mod tests { use super::super::super::pass::Context; }",
    ] {
        let found = violations(Path::new("cache/store.rs"), code);
        assert_eq!(found, expected, "{code}");
    }
    assert_eq!(
        violations(Path::new("cache/mod.rs"), "use super::pass::Context;"),
        ["cache/mod.rs imports from the later folder `pass`"]
    );
}

#[test]
fn an_import_through_the_crate_root_is_found() {
    for (code, name) in [
        ("use crate::Kind;", "Kind"),
        ("use crate::*;", "*"),
        ("use crate::layers::RetryLayer;", "layers"),
        ("use crate::write::Write;", "write"),
    ] {
        let expected = format!("stack/request.rs imports `{name}` through the crate root");
        assert_eq!(violations(Path::new("stack/request.rs"), code), [expected]);
    }
}

#[test]
fn downward_imports_and_links_in_comments_are_allowed() {
    let code = r#"
        use super::Index;
        use crate::{cache::Scope, object::Kind};
        /// See [`Context`](crate::Context).
        pub(crate) const TARGET: &str = "lapstrake::pass";
        pub(super) fn f() {}
        mod tests { use super::{*, super::Index}; }
    "#;
    assert_eq!(violations(Path::new("cache/store.rs"), code), [""; 0]);
}
