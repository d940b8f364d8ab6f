//! Compiles `layers/` as part of another crate, which proves that the built-in layers use only the public API.

use std::{fs, path::Path};

#[path = "../layers/mod.rs"]
pub mod layers;

fn sources(folder: &Path) -> Vec<(String, String)> {
    let read = |path: &Path| {
        vec![(
            path.display().to_string(),
            fs::read_to_string(path).unwrap(),
        )]
    };
    let paths = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| {
            if path.is_dir() {
                sources(&path)
            } else {
                read(&path)
            }
        })
        .collect()
}

#[test]
fn the_runtime_names_no_layer() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let index = fs::read_to_string(root.join("layers/mod.rs")).unwrap();
    let exported = index.lines().filter(|line| line.starts_with("pub use"));
    let words = exported.flat_map(|line| line.split(|c: char| !c.is_alphanumeric()));
    let names: Vec<&str> = words
        .filter(|word| word.ends_with("Layer"))
        .chain(["layers::"])
        .collect();
    assert!(names.contains(&"RetryLayer"));

    for (path, text) in sources(&root.join("src"))
        .iter()
        .filter(|(path, _)| !path.ends_with("prelude.rs"))
    {
        for line in text
            .lines()
            .filter(|line| !line.trim_start().starts_with("//"))
        {
            assert!(
                !names.iter().any(|name| line.contains(name)),
                "{path}: {line}"
            );
        }
    }
}
