//! Draws values from the OpenAPI schema of a CRD. The same seed always gives the same values.

use base64::{Engine, engine::general_purpose::STANDARD};
use fastrand::Rng;
use regex::Regex;
use serde_json::{Map, Value, json};

use crate::object::schema;

/// Strings of the sorts that CRDs hold, with the odd ones that careless parsing trips over.
const WORDS: [&str; 24] = [
    "",
    "a",
    "b",
    "web",
    "db-0",
    "Ready",
    "0",
    "8080",
    "-1",
    "1.5",
    "30s",
    "5m",
    "100m",
    "1Gi",
    "v1.2.3",
    "1.2.3",
    "example.com",
    "example.com:443",
    "nginx:1.27",
    "https://example.com/a",
    "/var/lib",
    "0 * * * *",
    "a b,c=d",
    "größe",
];

/// How often a value is drawn again if it breaks a pattern or repeats a key.
const ATTEMPTS: usize = 32;

/// How many more items than the least a list or a map may get.
const EXTRA_ITEMS: u64 = 3;

/// The most items or characters that are drawn, whatever the schema asks for.
const MAX_SIZE: u64 = 1024;

pub(super) struct Sampler {
    rng: Rng,
    /// The chance that an optional field is present. It differs between seeds, so that some objects
    /// are nearly empty and others nearly full.
    density: f64,
}

impl Sampler {
    pub(super) fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let density = rng.f64().sqrt();
        Self { rng, density }
    }

    /// Returns a value for `schema`, or `None` if it has found none, as for a rare `pattern`.
    ///
    /// CEL rules, `allOf` and `not` are ignored, so validate the value if they matter.
    pub(super) fn draw(&mut self, schema: &Value) -> Option<Value> {
        if let Some(choices) = schema["enum"].as_array() {
            let choices: Vec<&Value> = choices.iter().filter(|it| !it.is_null()).collect();
            return self.rng.choice(choices).cloned();
        }
        let is_int_or_string = schema["x-kubernetes-int-or-string"] == true;
        match schema["type"].as_str() {
            Some("object") => self.object(schema),
            Some("array") => self.array(schema),
            Some("boolean") => Some(self.rng.bool().into()),
            Some("integer") => self.integer(schema).map(Value::from),
            Some("number") => Some(self.number(schema)),
            None if is_int_or_string && self.rng.bool() => Some(self.rng.u8(..).into()),
            _ => self.string(schema),
        }
    }

    fn size(&mut self, schema: &Value, least: &str, most: &str) -> usize {
        let least = schema[least].as_u64().unwrap_or(0).min(MAX_SIZE);
        let most = schema[most].as_u64().unwrap_or(u64::MAX);
        self.rng.u64(least..=most.clamp(least, least + EXTRA_ITEMS)) as usize
    }

    fn object(&mut self, schema: &Value) -> Option<Value> {
        // A union lists the fields of each variant as required.
        let variants = schema["oneOf"].as_array().or(schema["anyOf"].as_array());
        let variants = variants.map_or(&[][..], Vec::as_slice);
        let variant = self.rng.choice(variants).unwrap_or(&Value::Null);
        let mut fields = Map::new();
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let is_of_other = variants.iter().any(|other| requires(other, name));
            if requires(schema, name) || requires(variant, name) {
                fields.insert(name.clone(), self.draw(field)?);
            } else if !is_of_other && self.rng.f64() < self.density {
                fields.extend(self.draw(field).map(|value| (name.clone(), value)));
            }
        }
        let entries = &schema["additionalProperties"];
        if entries.is_object() || schema::preserves_unknown_fields(schema) {
            for index in 0..self.size(schema, "minProperties", "maxProperties") {
                fields.extend(
                    self.draw(entries)
                        .map(|value| (format!("key{index}"), value)),
                );
            }
        }
        Some(fields.into())
    }

    fn array(&mut self, schema: &Value) -> Option<Value> {
        let keys = schema::list_keys(schema);
        let is_set = schema["x-kubernetes-list-type"] == "set";
        let size = self.size(schema, "minItems", "maxItems");
        let mut items: Vec<Value> = Vec::new();
        for _ in 0..size + ATTEMPTS {
            if items.len() == size {
                break;
            }
            let item = self.draw(&schema["items"])?;
            let repeats = |other: &Value| match keys.as_slice() {
                [] => is_set && *other == item,
                keys => keys.iter().all(|key| other[key] == item[key]),
            };
            if !items.iter().any(repeats) {
                items.push(item);
            }
        }
        Some(items.into())
    }

    fn integer(&mut self, schema: &Value) -> Option<i64> {
        let (mut least, mut most) = match schema["format"].as_str().unwrap_or_default() {
            "int8" => (i8::MIN.into(), i8::MAX.into()),
            "int16" => (i16::MIN.into(), i16::MAX.into()),
            "int32" => (i32::MIN.into(), i32::MAX.into()),
            "uint8" => (0, u8::MAX.into()),
            "uint16" => (0, u16::MAX.into()),
            "uint32" => (0, u32::MAX.into()),
            "uint" | "uint64" => (0, i64::MAX),
            _ => (i64::MIN, i64::MAX),
        };
        if let Some(minimum) = schema["minimum"].as_f64() {
            let margin = i64::from(schema["exclusiveMinimum"] == true);
            least = least.max((minimum.ceil() as i64).saturating_add(margin));
        }
        if let Some(maximum) = schema["maximum"].as_f64() {
            let margin = i64::from(schema["exclusiveMaximum"] == true);
            most = most.min((maximum.floor() as i64).saturating_sub(margin));
        }
        if least > most {
            return None;
        }
        let drawn = match self.rng.u8(..10) {
            0 => least,
            1 => most,
            2..6 => self.rng.i64(-1..4).clamp(least, most),
            _ => self.rng.i64(0..1000).clamp(least, most),
        };
        let step = schema["multipleOf"].as_f64().map_or(1, |step| step as i64);
        Some(drawn - drawn % step.max(1))
    }

    fn number(&mut self, schema: &Value) -> Value {
        let least = schema["minimum"].as_f64().unwrap_or(f64::MIN);
        let most = schema["maximum"].as_f64().unwrap_or(f64::MAX);
        let number = (f64::from(self.rng.i32(-8..40)) / 4.0).max(least).min(most);
        // The API server writes 1.0 as 1.
        if number.fract() == 0.0 {
            json!(number as i64)
        } else {
            json!(number)
        }
    }

    fn string(&mut self, schema: &Value) -> Option<Value> {
        let digit = self.rng.u8(1..10);
        let formatted = match schema["format"].as_str().unwrap_or_default() {
            "date-time" => format!("2024-0{digit}-01T12:00:00Z"),
            "date" => format!("2024-0{digit}-01"),
            "duration" => format!("{digit}s"),
            "byte" => STANDARD.encode([digit]),
            "ip" | "ipv4" => format!("192.0.2.{digit}"),
            "ipv6" => format!("2001:db8::{digit}"),
            "cidr" => format!("10.{digit}.0.0/16"),
            "hostname" => format!("host{digit}.example.com"),
            "email" => format!("user{digit}@example.com"),
            "uri" => format!("https://example.com/{digit}"),
            "uuid" => format!("00000000-0000-4000-8000-00000000000{digit}"),
            _ => return self.text(schema),
        };
        Some(formatted.into())
    }

    fn text(&mut self, schema: &Value) -> Option<Value> {
        let pattern = schema["pattern"]
            .as_str()
            .and_then(|it| Regex::new(it).ok());
        let least = schema["minLength"].as_u64().unwrap_or(0).min(MAX_SIZE) as usize;
        let most = schema["maxLength"].as_u64().unwrap_or(MAX_SIZE) as usize;
        for _ in 0..ATTEMPTS {
            let word = self.rng.choice(WORDS).unwrap_or_default();
            let length = word.chars().count().max(least).min(most);
            let text: String = word
                .chars()
                .chain(std::iter::repeat('a'))
                .take(length)
                .collect();
            if pattern
                .as_ref()
                .is_none_or(|pattern| pattern.is_match(&text))
            {
                return Some(text.into());
            }
        }
        schema.get("example").or(schema.get("default")).cloned()
    }
}

fn requires(schema: &Value, name: &str) -> bool {
    let mut required = schema["required"].as_array().into_iter().flatten();
    required.any(|it| it == name)
}
