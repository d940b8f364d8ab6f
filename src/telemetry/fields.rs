//! Fields in text logs. A span's are formatted when it opens, though few spans are ever logged in, so the usual
//! values take a short cut to the same text.

use std::{error::Error, fmt};

use tracing::field::{Field, Visit};
use tracing_subscriber::{
    field::{RecordFields, VisitOutput},
    fmt::{
        FormatFields,
        format::{DefaultFields, DefaultVisitor, Writer},
    },
};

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

struct Visitor<'w> {
    writer: Writer<'w>,
    is_first: bool,
    result: fmt::Result,
}

impl Visitor<'_> {
    fn quickly(&mut self, field: &Field, value: impl FnOnce(&mut Writer<'_>) -> fmt::Result) {
        let gap = if std::mem::take(&mut self.is_first) {
            ""
        } else {
            " "
        };
        let name = [gap, field.name(), "="]
            .into_iter()
            .try_for_each(|part| self.writer.write_str(part));
        self.result = self.result.and(name).and(value(&mut self.writer));
    }

    fn as_usual(&mut self, record: impl FnOnce(&mut DefaultVisitor<'_>)) {
        let mut visitor =
            DefaultVisitor::new(self.writer.by_ref(), std::mem::take(&mut self.is_first));
        record(&mut visitor);
        self.result = self.result.and(visitor.finish());
    }
}

/// The default visitor gives some names a meaning.
fn is_ordinary(field: &Field) -> bool {
    field.name() != "message" && !field.name().contains(['.', '#'])
}

impl Visit for Visitor<'_> {
    fn record_str(&mut self, field: &Field, text: &str) {
        if is_ordinary(field)
            && text
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-./_".contains(&byte))
        {
            self.quickly(field, |writer| {
                ["\"", text, "\""]
                    .into_iter()
                    .try_for_each(|part| writer.write_str(part))
            });
        } else {
            self.as_usual(|visitor| visitor.record_str(field, text));
        }
    }

    fn record_error(&mut self, field: &Field, error: &(dyn Error + 'static)) {
        self.as_usual(|visitor| visitor.record_error(field, error));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        if is_ordinary(field) {
            self.quickly(field, |writer| write!(writer, "{value:?}"));
        } else {
            self.as_usual(|visitor| visitor.record_debug(field, value));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tracing_subscriber::util::SubscriberInitExt;

    use super::*;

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
