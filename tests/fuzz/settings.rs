//! No flag's value causes a panic, and a selector or a shard reads back as it was printed.

#![no_main]

use lapstrake::{Settings, clap::Parser};

const FLAGS: [&str; 7] = [
    "selector",
    "shard",
    "namespace",
    "concurrency",
    "admin-address",
    "inspector",
    "drain-limit",
];

libfuzzer_sys::fuzz_target!(|input: (u8, &str)| {
    let flag = format!(
        "--{}={}",
        FLAGS[usize::from(input.0) % FLAGS.len()],
        input.1
    );
    let Ok(settings) = Settings::try_parse_from(["operator", &flag]) else {
        return;
    };
    if let Some(selector) = settings.selector {
        assert_eq!(selector.to_string().parse().ok(), Some(selector));
    }
    if let Some(shard) = settings.shard {
        assert_eq!(shard.to_string().parse().ok(), Some(shard));
    }
});
