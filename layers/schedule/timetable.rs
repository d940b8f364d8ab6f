//! Parses a cron expression as a CronJob would, and finds its times.

use croner::parser::{CronParser, FixedTimeRule, Year};
use jiff::{Timestamp, ZonedDateTime, tz::TimeZone};

/// A time, in whole seconds since the Unix epoch.
pub(super) type Second = i64;

/// The longest expression, and the longest name of a time zone, in bytes.
const MAX_BYTES: usize = 256;

const MACROS: [&str; 7] = [
    "@YEARLY",
    "@ANNUALLY",
    "@MONTHLY",
    "@WEEKLY",
    "@DAILY",
    "@MIDNIGHT",
    "@HOURLY",
];

/// The times of a valid expression in one time zone.
#[derive(Clone, Debug)]
pub(super) struct Timetable {
    cron: croner::Cron,
    zone: TimeZone,
    /// The zone and the expression in a normal form, so that a change of spacing, of case or of the
    /// place where the zone is named does not count as an edit. Records store this text.
    pub(super) text: String,
}

impl Timetable {
    /// Parses `expression`, or returns what is wrong with it. `zone` may be empty.
    pub(super) fn parse(expression: &str, zone: &str) -> Result<Self, String> {
        for (what, text) in [("expression", expression), ("time zone", zone)] {
            let length = text.len();
            if length > MAX_BYTES {
                return Err(format!(
                    "its {what} has {length} bytes, and the limit is {MAX_BYTES}"
                ));
            }
        }
        let mut words = expression.split_whitespace().peekable();
        let prefix = words.peek().and_then(|word| {
            word.strip_prefix("CRON_TZ=")
                .or_else(|| word.strip_prefix("TZ="))
        });
        let zone = find_zone(prefix, zone.trim())?;
        let fields: Vec<String> = words
            .skip(prefix.iter().len())
            .map(str::to_ascii_uppercase)
            .collect();

        let invalid = |cause: String| format!("{expression:?} is not a cron expression: {cause}");
        let pattern = normalize(fields).map_err(invalid)?;
        // With `NoWildcard`, every listed time of day runs once on the days when the clocks change.
        // croner's default would drop the first run of `30 2,14 * * *` in spring.
        let parser = CronParser::builder()
            .year(Year::Disallowed)
            .sloppy_ranges(true)
            .fixed_time_rule(FixedTimeRule::NoWildcard)
            .build();
        let cron = parser
            .parse(&pattern)
            .map_err(|error| invalid(error.to_string().trim_end_matches('.').into()))?;

        let text = format!("TZ={} {pattern}", zone.iana_name().unwrap_or("UTC"));
        let timetable = Self { cron, zone, text };
        if timetable.after(0).is_none() {
            return Err(format!("{expression:?} names a date that never comes"));
        }
        Ok(timetable)
    }

    /// Returns the first scheduled time that is later than `time`.
    pub(super) fn after(&self, time: Second) -> Option<Second> {
        let found = self.cron.find_next_occurrence(&self.zoned(time)?, false);
        Some(found.ok()?.timestamp().as_second())
    }

    /// Returns the last scheduled time that is not later than `time`.
    pub(super) fn at_or_before(&self, time: Second) -> Option<Second> {
        let found = self.cron.find_previous_occurrence(&self.zoned(time)?, true);
        Some(found.ok()?.timestamp().as_second())
    }

    fn zoned(&self, time: Second) -> Option<ZonedDateTime> {
        let time = Timestamp::from_second(time).ok()?;
        Some(time.to_zoned_datetime(self.zone.clone()))
    }
}

/// Looks up the zone that the expression's `prefix` or the `option` names.
fn find_zone(prefix: Option<&str>, option: &str) -> Result<TimeZone, String> {
    let name = match prefix {
        None if option.is_empty() => return Ok(TimeZone::UTC),
        None => option,
        Some(prefix) if option.is_empty() || option.eq_ignore_ascii_case(prefix) => prefix,
        Some(prefix) => {
            return Err(format!("it has two time zones, {prefix:?} and {option:?}"));
        }
    };
    let zone = TimeZone::get(name).ok().filter(|zone| !zone.is_unknown());
    zone.ok_or_else(|| format!("{name:?} is not an IANA time zone, such as \"Europe/Berlin\""))
}

/// Rewrites the fields so that croner reads them as Kubernetes does.
fn normalize(mut fields: Vec<String>) -> Result<String, String> {
    if let Some(name) = fields.first().filter(|first| first.starts_with('@')) {
        if name == "@EVERY" {
            let cause = "@every is not supported; name the times instead, such as \"0 * * * *\" for \
                         every hour or \"*/15 * * * *\" for every 15 minutes";
            return Err(cause.into());
        }
        if fields.len() > 1 || !MACROS.contains(&name.as_str()) {
            let macros = MACROS.join(", ").to_ascii_lowercase();
            return Err(format!("the macros are {macros}, and they stand alone"));
        }
        return Ok(name.clone());
    }
    for field in &mut fields {
        *field = field.replace('?', "*");
    }
    let count = fields.len();
    let (5 | 6, [.., day, _month, weekday]) = (count, &mut *fields) else {
        return Err(format!(
            "it has {count} fields instead of 5 (minute, hour, day of month, month, day of week)"
        ));
    };
    for field in [&mut *day, &mut *weekday] {
        // These extensions can name the very day on which the clocks skip an hour. The search for a
        // time in that hour would go on for thousands of years.
        if field.replace("WED", "").contains(['L', 'W', '#', '+']) {
            return Err(format!(
                "{field:?} has L, W, # or +, which a CronJob does not accept either"
            ));
        }
        // A day matches either field, unless one of them is unrestricted. croner knows only the
        // plainest spelling of that.
        if field.split(',').any(|item| matches!(item, "*" | "*/1")) {
            *field = "*".into();
        }
    }
    // croner's week ends with a second Sunday, which an open-ended step such as `1/2` would reach.
    let items = weekday.split(',').map(|item| match item.split_once('/') {
        Some((start, step)) if !start.contains(['*', '-']) => format!("{start}-6/{step}"),
        _ => item.to_owned(),
    });
    *weekday = items.collect::<Vec<_>>().join(",");
    Ok(fields.join(" "))
}
