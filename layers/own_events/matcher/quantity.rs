//! Computes the canonical form in which the API server stores a quantity, such as `500m` for `0.5`.
//!
//! The canonical form keeps to the family of suffixes that was sent, decimal or binary. It uses the
//! largest suffix in that family which leaves a whole number.

/// Amounts are computed in billionths, which are the smallest unit that a quantity can express.
const NANOS_PER_UNIT: u128 = 1_000_000_000;
const NANOS_PER_THOUSANDTH: u128 = 1_000_000;

/// The decimal suffixes. The suffix at index `i` stands for 1000 to the power `i` billionths.
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

/// The binary suffixes. The suffix at index `i` stands for 1024 to the power `i` whole units.
const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// Returns the form in which the API server stores the quantity `text`. With
/// `round_to_thousandths`, the amount is first rounded up, as it is in `resources.requests`.
///
/// Returns `None` if `text` is invalid, or has a rare form that this function does not try to
/// predict: a sign, an exponent, a huge number, or a form such as `1.500` or `01Gi`, which the API
/// server may store unchanged.
pub(super) fn canonical(text: &str, round_to_thousandths: bool) -> Option<String> {
    let is_in_suffix = |c: char| !c.is_ascii_digit() && c != '.';
    let suffix_start = text.find(is_in_suffix).unwrap_or(text.len());
    let (number, suffix) = text.split_at(suffix_start);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if number.ends_with('.') || may_be_stored_unchanged(whole, fraction) {
        return None;
    }

    let unit = Unit::of(suffix)?;
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let decimal_places = u32::try_from(fraction.len()).ok()?;
    let divisor = 10u128.checked_pow(decimal_places)?;
    let mut nanos = digits.checked_mul(unit.nanos)?.div_ceil(divisor);
    if round_to_thousandths {
        nanos = nanos.checked_next_multiple_of(NANOS_PER_THOUSANDTH)?;
    }

    if nanos == 0 {
        return Some("0".into());
    }
    let whole_units = nanos / NANOS_PER_UNIT;
    if whole_units > i64::MAX as u128 {
        return None;
    }
    // The API server writes a binary quantity with a decimal suffix if it is below 1Ki or is not a
    // whole number.
    if unit.is_binary && nanos.is_multiple_of(NANOS_PER_UNIT) && whole_units >= 1024 {
        with_largest_suffix(whole_units, 1024, &BINARY_SUFFIXES)
    } else {
        with_largest_suffix(nanos, 1000, &DECIMAL_SUFFIXES)
    }
}

/// Returns `true` if the API server may store a number with these digits before and after the
/// decimal point just as it was sent, although the number is not in canonical form.
fn may_be_stored_unchanged(whole: &str, fraction: &str) -> bool {
    let has_leading_zero = whole.len() > 1 && whole.starts_with('0');
    let is_at_least_one = !whole.trim_start_matches('0').is_empty();
    let has_groups_of_three_decimals = !fraction.is_empty() && fraction.len().is_multiple_of(3);
    has_leading_zero || (is_at_least_one && has_groups_of_three_decimals)
}

/// The unit that a quantity's suffix stands for.
struct Unit {
    /// The size of the unit in billionths.
    nanos: u128,
    is_binary: bool,
}

impl Unit {
    /// Returns the unit for `suffix`, or `None` if it is unknown. The empty suffix is decimal.
    fn of(suffix: &str) -> Option<Self> {
        let power_in = |suffixes: &[&str]| {
            let index = suffixes.iter().position(|other| *other == suffix)?;
            u32::try_from(index).ok()
        };
        if let Some(power) = power_in(&DECIMAL_SUFFIXES) {
            return Some(Self {
                nanos: 1000u128.pow(power),
                is_binary: false,
            });
        }
        let power = power_in(&BINARY_SUFFIXES)?;
        Some(Self {
            nanos: 1024u128.pow(power) * NANOS_PER_UNIT,
            is_binary: true,
        })
    }
}

/// Formats `amount` with the largest of `suffixes` that leaves a whole number. `amount` is in the
/// unit of the first suffix and must not be zero. Each suffix is `base` times the previous suffix.
fn with_largest_suffix(mut amount: u128, base: u128, suffixes: &[&str]) -> Option<String> {
    let mut power = 0;
    while amount.is_multiple_of(base) {
        amount /= base;
        power += 1;
    }
    let suffix = suffixes.get(power)?;
    Some(format!("{amount}{suffix}"))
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
    fn invalid_and_rare_forms_have_no_canonical_form() {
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
