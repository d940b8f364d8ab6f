//! The test kit's stand-in kubelet.
