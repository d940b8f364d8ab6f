//! Conversion between the versions of a CRD.
