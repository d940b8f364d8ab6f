//! Shapes of load that the Site benchmark lacks.

fn main() {}
