//! Tests of the comparison and the application of schemas.
