//! The two versions of the `Site` kind, and the functions that convert between them.

pub(crate) mod v1alpha1 {
    use kube::CustomResource;
    use schemars::JsonSchema;
    use serde::{Deserialize, Serialize};

    #[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
    #[kube(group = "example.com", version = "v1alpha1", kind = "Site", namespaced)]
    pub(crate) struct SiteSpec {
        /// The name at which the site is served. `v1` calls this `hostname`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub(crate) host: Option<String>,
        pub(crate) replicas: u16,
    }
}

pub(crate) mod v1 {
    use kube::CustomResource;
    use schemars::JsonSchema;
    use serde::{Deserialize, Serialize};

    #[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
    #[kube(group = "example.com", version = "v1", kind = "Site", namespaced)]
    pub(crate) struct SiteSpec {
        /// The name at which the site is served. No two sites may have the same one.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub(crate) hostname: Option<String>,
        pub(crate) replicas: u16,
        /// Who answers for the site. The default is whoever first writes it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub(crate) contact: Option<String>,
    }
}

/// lapstrake copies the metadata, so neither function needs a name.
pub(crate) fn to_v1(site: v1alpha1::Site) -> v1::Site {
    let spec = v1::SiteSpec {
        hostname: site.spec.host,
        replicas: site.spec.replicas,
        contact: None,
    };
    v1::Site::new("", spec)
}

/// `v1alpha1` has no place for the contact. lapstrake keeps it, and restores it on the way back.
pub(crate) fn from_v1(site: v1::Site) -> v1alpha1::Site {
    let spec = v1alpha1::SiteSpec {
        host: site.spec.hostname,
        replicas: site.spec.replicas,
    };
    v1alpha1::Site::new("", spec)
}
