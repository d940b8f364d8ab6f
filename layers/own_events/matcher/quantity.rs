//! The spelling in which the server stores a quantity: in the same family of suffixes, with the largest one that
//! leaves a whole number.

const NANOS: u128 = 1_000_000_000;
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
const BINARY: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// `None` for what is not worth being sure about: signs, exponents, huge numbers, and forms such as `1.500` and `01Gi` that the
/// server may keep as they are.
pub(super) fn canonical(text: &str, round_to_thousandths: bool) -> Option<String> {
    let (number, suffix) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if number.ends_with('.')
        || whole.len() > 1 && whole.starts_with('0')
        || !fraction.is_empty()
            && fraction.len() % 3 == 0
            && !whole.trim_start_matches('0').is_empty()
    {
        return None;
    }
    let power = |family: &[&str]| {
        family
            .iter()
            .position(|other| *other == suffix)
            .and_then(|power| u32::try_from(power).ok())
    };
    let (unit, is_binary) = match power(&DECIMAL) {
        Some(power) => (1000u128.pow(power), false),
        None => (1024u128.pow(power(&BINARY)?) * NANOS, true),
    };
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let nanos = digits
        .checked_mul(unit)?
        .div_ceil(10u128.checked_pow(fraction.len().try_into().ok()?)?);
    let nanos = nanos.checked_next_multiple_of(if round_to_thousandths { 1_000_000 } else { 1 })?;
    match nanos {
        0 => Some("0".into()),
        _ if nanos / NANOS > i64::MAX as u128 => None,
        // A binary quantity below 1Ki, or with a fraction, is written as a decimal one.
        _ if is_binary && nanos % NANOS == 0 && nanos / NANOS >= 1024 => {
            reduce(nanos / NANOS, 1024, &BINARY)
        }
        _ => reduce(nanos, 1000, &DECIMAL),
    }
}

fn reduce(mut amount: u128, base: u128, suffixes: &[&str]) -> Option<String> {
    let mut power = 0;
    while amount.is_multiple_of(base) {
        (amount, power) = (amount / base, power + 1);
    }
    Some(format!("{amount}{}", suffixes.get(power)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_spelled_as_the_server_stores_them() {
        for (sent, stored) in [
            ("0.5", "500m"),
            ("1000m", "1"),
            ("1000", "1k"),
            ("1.5", "1500m"),
            ("0.0001", "1m"),
            ("0.0", "0"),
            ("1024Mi", "1Gi"),
            ("1.5Gi", "1536Mi"),
            ("0.5Ki", "512"),
            ("0.1Gi", "107374182400m"),
            ("1073741824", "1073741824"),
        ] {
            assert_eq!(canonical(sent, true).as_deref(), Some(stored), "{sent}");
        }
        assert_eq!(canonical("0.0001", false).as_deref(), Some("100u"));
    }

    #[test]
    fn doubtful_forms_prove_nothing() {
        for sent in [
            "",
            ".",
            "1.",
            "1.2.3",
            "+1",
            "-1",
            "1e3",
            "1.500",
            "0500m",
            "1KB",
            "99999Ei",
            &"9".repeat(60),
            "é",
        ] {
            assert_eq!(canonical(sent, true), None, "{sent}");
        }
    }
}
