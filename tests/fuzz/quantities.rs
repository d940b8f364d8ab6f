//! A quantity's stored spelling is stable, and stands for the same amount, rounded up.

#![no_main]

#[path = "../../layers/own_events/matcher/quantity.rs"]
mod quantity;

fn amount(text: &str) -> f64 {
    let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = |letters: &str| letters.find(suffix.chars().next().unwrap_or(' ')).unwrap() as i32;
    let unit = if suffix.ends_with('i') {
        1024f64.powi(power(" KMGTPE"))
    } else {
        1000f64.powi(power("num kMGTPE") - 3)
    };
    number.parse::<f64>().unwrap() * unit
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    for (rounded, step) in [(false, 1e-9), (true, 1e-3)] {
        let Some(stored) = quantity::canonical(text, rounded) else {
            continue;
        };
        assert_eq!(
            quantity::canonical(&stored, rounded).as_ref(),
            Some(&stored),
            "{text}"
        );
        let (sent, kept) = (amount(text), amount(&stored));
        assert!(
            (sent * (1.0 - 1e-12)..=(sent + step) * (1.0 + 1e-12)).contains(&kept),
            "{text} {stored}"
        );
    }
});
