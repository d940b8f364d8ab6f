//! Tests of the parts of the layer that do no I/O.

mod expressions;
mod model;

use k8s_openapi::jiff::Timestamp;

use super::timetable::{Second, Timetable};

fn second(time: &str) -> Second {
    time.parse::<Timestamp>().unwrap().as_second()
}

fn timetable(expression: &str) -> Timetable {
    Timetable::parse(expression, "").unwrap()
}
