//! Formats fields for text logs, with the same output as tracing-subscriber's default but faster.
//!
//! The logger formats a span's fields when the span opens, although most spans never have a line
//! logged inside them. Common values therefore take a fast path.

use std::{error::Error, fmt};

use tracing::field::{Field, Visit};
use tracing_subscriber::{
    field::{RecordFields, VisitOutput},
    fmt::{
        FormatFields,
        format::{DefaultFields, DefaultVisitor, Writer},
    },
};

/// A field formatter that writes simple fields directly. It leaves all other fields, and all
/// coloured output, to [`DefaultFields`].
pub(super) struct QuickFields;

impl<'w> FormatFields<'w> for QuickFields {
    fn format_fields<R: RecordFields>(&self, writer: Writer<'w>, fields: R) -> fmt::Result {
        if writer.has_ansi_escapes() {
            return DefaultFields::new().format_fields(writer, fields);
        }
        let mut visitor = Visitor {
            writer,
            is_first: true,
            result: Ok(()),
        };
        fields.record(&mut visitor);
        visitor.result
    }
}

/// Writes the fields of one span or event as `name=value` pairs, separated by spaces.
struct Visitor<'w> {
    writer: Writer<'w>,
    /// Whether no field has been written yet, so that the next field needs no space before it.
    is_first: bool,
    /// The first error from the writer, which `Visit`'s methods have no way to return.
    result: fmt::Result,
}

impl Visitor<'_> {
    /// Writes the field's name directly, and then calls `write_value`.
    fn write_directly(
        &mut self,
        field: &Field,
        write_value: impl FnOnce(&mut Writer<'_>) -> fmt::Result,
    ) {
        let is_first = std::mem::take(&mut self.is_first);
        let separator = if is_first { "" } else { " " };
        let wrote_name = write_all(&mut self.writer, [separator, field.name(), "="]);
        let wrote_value = write_value(&mut self.writer);
        self.result = self.result.and(wrote_name).and(wrote_value);
    }

    /// Lets `record` write one field through tracing-subscriber's default visitor.
    fn delegate(&mut self, record: impl FnOnce(&mut DefaultVisitor<'_>)) {
        let is_first = std::mem::take(&mut self.is_first);
        let mut visitor = DefaultVisitor::new(self.writer.by_ref(), is_first);
        record(&mut visitor);
        self.result = self.result.and(visitor.finish());
    }
}

fn write_all(writer: &mut Writer<'_>, parts: [&str; 3]) -> fmt::Result {
    for part in parts {
        writer.write_str(part)?;
    }
    Ok(())
}

/// Returns `false` for a field name that the default visitor may treat specially: `message`, names
/// that start with `log.`, and raw identifiers such as `r#type`.
fn is_ordinary(field: &Field) -> bool {
    field.name() != "message" && !field.name().contains(['.', '#'])
}

/// Returns `true` if `text` has only characters that `Debug` is sure to print without escaping.
fn needs_no_escaping(text: &str) -> bool {
    text.bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-./_".contains(&byte))
}

impl Visit for Visitor<'_> {
    fn record_str(&mut self, field: &Field, text: &str) {
        if is_ordinary(field) && needs_no_escaping(text) {
            self.write_directly(field, |writer| write_all(writer, ["\"", text, "\""]));
        } else {
            self.delegate(|visitor| visitor.record_str(field, text));
        }
    }

    fn record_error(&mut self, field: &Field, error: &(dyn Error + 'static)) {
        self.delegate(|visitor| visitor.record_error(field, error));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        if is_ordinary(field) {
            self.write_directly(field, |writer| write!(writer, "{value:?}"));
        } else {
            self.delegate(|visitor| visitor.record_debug(field, value));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tracing_subscriber::util::SubscriberInitExt;

    use super::*;

    /// Logs one event inside one span with the formatter `fields`, and returns the log.
    fn logged(fields: impl for<'w> FormatFields<'w> + Send + Sync + 'static) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        let log = tracing_subscriber::fmt()
            .without_time()
            .with_ansi(false)
            .fmt_fields(fields);
        let _log = log
            .with_writer(Arc::new(file.reopen().unwrap()))
            .set_default();
        let span = tracing::info_span!(
            "pass",
            name = "a-1",
            odd = "a\"\n\u{1b}[0m",
            n = 1.5,
            late = tracing::field::Empty
        );
        span.record("late", "yes");
        span.in_scope(|| tracing::info!(r#type = "x", "a.b" = 1, shown = %"a b", "one \u{1b}[31m"));
        std::fs::read_to_string(file.path()).unwrap()
    }

    #[test]
    fn the_text_is_that_of_the_default_format() {
        let text = logged(QuickFields);
        assert!(text.contains(r#"pass{name="a-1" odd="#), "{text}");
        assert_eq!(text, logged(DefaultFields::new()));
    }
}
