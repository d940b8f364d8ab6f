//! Gives a YAML scalar the type that kubectl gives it, which follows YAML 1.1.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;
use serde_saphyr::granit_parser::Tag;

/// Converts a scalar to JSON. `is_plain` says that it has no quotes and is not a block.
pub(super) fn resolve(
    text: &str,
    is_plain: bool,
    tag: Option<&Tag>,
) -> Result<Value, &'static str> {
    let standard_tag = tag.and_then(|tag| tag.suffix_in_namespace("tag:yaml.org,2002:"));
    match standard_tag.as_deref() {
        Some("bool" | "int" | "float" | "null") => infer(text),
        Some("binary") => decode_binary(text).ok_or("a `!!binary` value is not base64 of text"),
        None if is_plain && tag.is_none() => infer(text),
        _ => Ok(text.into()),
    }
}

fn infer(text: &str) -> Result<Value, &'static str> {
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => {
            true.into()
        }
        "n" | "N" | "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF" => {
            false.into()
        }
        ".nan" | ".NaN" | ".NAN" | ".inf" | ".Inf" | ".INF" | "+.inf" | "+.Inf" | "+.INF"
        | "-.inf" | "-.Inf" | "-.INF" => return Err("JSON has no such number; put it in quotes"),
        _ => number(text).unwrap_or_else(|| text.into()),
    })
}

fn number(text: &str) -> Option<Value> {
    if !text.starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first)) {
        return None;
    }
    let text = text.replace('_', "");
    integer(&text).or_else(|| float(&text))
}

fn integer(text: &str) -> Option<Value> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (radix, digits) = match unsigned.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => (16, digits),
        Some(("0o" | "0O", digits)) => (8, digits),
        Some(("0b" | "0B", digits)) => (2, digits),
        _ if unsigned.starts_with('0') => (8, unsigned),
        _ => (10, unsigned),
    };
    if digits.starts_with('+') {
        return None;
    }
    let magnitude = u64::from_str_radix(digits, radix).ok()?;
    if text.starts_with('-') {
        Some(0_i64.checked_sub_unsigned(magnitude)?.into())
    } else {
        Some(magnitude.into())
    }
}

fn float(text: &str) -> Option<Value> {
    // Rust also reads words such as `-inf`, which are text in YAML.
    let float = text.parse::<f64>().ok().filter(|float| float.is_finite())?;
    // kubectl sends `2.0` as `2`, which an integer field accepts.
    let is_whole = float.fract() == 0.0 && float.abs() < 1e18;
    Some(if is_whole {
        (float as i64).into()
    } else {
        float.into()
    })
}

fn decode_binary(text: &str) -> Option<Value> {
    let encoded: String = text.split_whitespace().collect();
    let bytes = BASE64_STANDARD.decode(encoded).ok()?;
    String::from_utf8(bytes).ok().map(Value::from)
}
