//! Tests against a real kube-apiserver. They share one control plane, and each has a namespace of its own.

mod support;

mod caches;
mod examples;
mod finalizers;
mod founding_cases;
mod ownership;
mod retries;
mod scheduling;
mod stacks;
mod startup;
mod testkit;
