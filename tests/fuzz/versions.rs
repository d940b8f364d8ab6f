//! Versions have the order of their numbers, and no other.

#![no_main]

#[path = "../../src/object/version.rs"]
#[allow(dead_code, reason = "only the order is fuzzed")]
mod version;

use version::Version;

libfuzzer_sys::fuzz_target!(|texts: [&str; 2]| {
    let [a, b] = texts.map(Version::from);
    let order = a.partial_cmp(&b);
    assert_eq!(order, b.partial_cmp(&a).map(|order| order.reverse()));
    assert_eq!(
        order.is_some_and(|order| order.is_eq()),
        texts[0] == texts[1]
    );
    match texts.map(|text| {
        text.parse::<u128>()
            .ok()
            .filter(|number| *number > 0 && number.to_string() == text)
    }) {
        [Some(a), Some(b)] => assert_eq!(order, Some(a.cmp(&b))),
        _ if texts[0] != texts[1] && texts.iter().all(|text| text.len() < 39) => {
            assert_eq!(order, None)
        }
        _ => {}
    }
});
