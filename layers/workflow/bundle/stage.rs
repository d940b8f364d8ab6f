//! The order in which a bundle writes its objects. It deletes them in the opposite order.

use kube::{ResourceExt, api::DynamicObject};
use lapstrake::Kind;

/// The annotation that puts an object in a wave. A wave starts when the earlier ones are ready.
pub(super) const WAVE_ANNOTATION: &str = "lapstrake.dev/wave";

/// An object's place in the order. The objects of one step are written concurrently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Step {
    pub(super) wave: i32,
    pub(super) stage: Stage,
}

/// A part of a wave. Only `Definitions` must be ready before the next stage is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    /// CRDs and Namespaces, without which other objects cannot be created.
    Definitions,
    /// What pods and bindings refer to, and the policies that must apply to the first pod.
    Prerequisites,
    /// Role bindings, which a pod needs as soon as it starts.
    Bindings,
    /// Workloads, and every other built-in kind.
    BuiltIn,
    /// Custom resources. They are deleted while their controller can still remove its finalizers.
    Custom,
    /// What makes the API server call a workload, or refuse the bundle's other objects.
    Interceptors,
}

impl Step {
    /// Places an object of `kind`. `wave` is the value of its annotation, if it has one.
    pub(super) fn new(kind: &Kind, wave: Option<i32>) -> Self {
        let stage = Stage::of(kind);
        let default_wave = match stage {
            Stage::Definitions => i32::MIN,
            _ => 0,
        };
        Self {
            wave: wave.unwrap_or(default_wave),
            stage,
        }
    }

    /// Places an object that is in the cluster.
    pub(super) fn of_live(kind: &Kind, object: &DynamicObject) -> Self {
        let wave = object.annotations().get(WAVE_ANNOTATION);
        Self::new(kind, wave.and_then(|wave| wave.parse().ok()))
    }

    /// Returns `true` if everything up to this step must be ready before `next` is written.
    pub(super) fn gates(self, next: Self) -> bool {
        self.wave != next.wave || self.stage == Stage::Definitions
    }
}

impl Stage {
    fn of(kind: &Kind) -> Self {
        if !kind.is_built_in() {
            return Self::Custom;
        }
        match kind.name() {
            "CustomResourceDefinition" | "Namespace" => Self::Definitions,
            "ClusterRole"
            | "ConfigMap"
            | "IngressClass"
            | "LimitRange"
            | "NetworkPolicy"
            | "PersistentVolume"
            | "PersistentVolumeClaim"
            | "PriorityClass"
            | "ResourceQuota"
            | "Role"
            | "RuntimeClass"
            | "Secret"
            | "ServiceAccount"
            | "StorageClass" => Self::Prerequisites,
            "ClusterRoleBinding" | "RoleBinding" => Self::Bindings,
            "APIService"
            | "MutatingAdmissionPolicyBinding"
            | "MutatingWebhookConfiguration"
            | "ValidatingAdmissionPolicyBinding"
            | "ValidatingWebhookConfiguration" => Self::Interceptors,
            _ => Self::BuiltIn,
        }
    }
}

/// Returns `true` for PersistentVolumeClaims. A claim may stay unbound until a pod uses it, and
/// stays terminating until that pod is gone, so a bundle that waited for it could deadlock.
pub(super) fn is_claim(kind: &Kind) -> bool {
    (kind.group(), kind.name()) == ("", "PersistentVolumeClaim")
}
