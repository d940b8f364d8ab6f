//! Generates the YAML that installs an operator in a cluster.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Install,
    needs::Needs,
    rules::{RBAC_GROUP, Rules},
};
use crate::{
    error::{Error, ErrorKind},
    operator::{Operator, Settings},
};

/// Everything that an operator's manifests are generated from.
pub(super) struct ManifestInputs<'a> {
    pub(super) operator: &'a Operator,
    pub(super) install: &'a Install,
    /// The name of the workload, its container and its ServiceAccount.
    pub(super) name: &'a str,
    /// The operator's settings, with leader election turned on if `install` asks for shards or for
    /// several replicas.
    pub(super) settings: Settings,
    pub(super) needs: Needs,
    /// The operator's CRDs, with those of one name merged.
    pub(super) crds: Vec<CustomResourceDefinition>,
}

impl Operator {
    /// Returns the YAML of the CRDs that were given to [`crd`](Self::crd).
    ///
    /// A CRD with a conversion webhook refers to the operator's Service, in the default namespace of
    /// the operator's client.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Config`] if the operator has no CRDs, or has several of one name
    /// that cannot be merged.
    pub fn crds(&self) -> Result<String, Error> {
        self.crds_for(&Install {
            own_namespace: self.client.default_namespace().into(),
            ..Install::new("")
        })
    }

    /// Returns the YAML of the CRDs that the manifests for `install` have.
    pub(super) fn crds_for(&self, install: &Install) -> Result<String, Error> {
        if self.crds.is_empty() {
            return Err(Error::cannot(
                ErrorKind::Config,
                "print the CRDs of",
                &self.name,
                "it has none",
            )
            .remedy("give each to `Operator::crd`"));
        }
        let settings = self.installed_settings(install)?;
        to_yaml(&self.installed_crds(install, &settings)?)
    }

    /// Returns the settings with which the pods of `install` run.
    fn installed_settings(&self, install: &Install) -> Result<Settings, Error> {
        let mut settings = self.settings.clone();
        if (install.replicas > 1 && !settings.balance) || install.shards.is_some() {
            settings.leader_elect = true;
        }
        #[cfg(feature = "webhook")]
        {
            let name = install.name.as_deref().unwrap_or(&self.name);
            super::webhooks::adapt_settings(self, install, name, &mut settings)?;
        }
        Ok(settings)
    }

    fn installed_crds(
        &self,
        install: &Install,
        settings: &Settings,
    ) -> Result<Vec<CustomResourceDefinition>, Error> {
        let crds = self.shipped_crds(settings, &install.own_namespace)?;
        #[cfg(feature = "webhook")]
        let crds = super::conversions::with_injection(self, install, settings, crds)?;
        Ok(crds)
    }

    /// Returns the YAML that installs the operator with its present settings, without contacting a
    /// cluster.
    ///
    /// The YAML has the CRDs, a ServiceAccount, roles with only the RBAC permissions that the
    /// operator needs, and a Deployment or StatefulSet that meets the `restricted` Pod Security
    /// Standard. An operator with webhooks also gets a Service and the webhook configurations, and
    /// always elects a leader. With [`Install::olm`] it has a ClusterServiceVersion instead.
    ///
    /// The container's arguments are those that [`Cli`](crate::Cli) expects: `run`, followed by the
    /// flags of [`Settings`].
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Config`] if a name, an option or a setting is invalid, or if two of
    /// them cannot be combined. It fails in the same way for a controller that was built with
    /// [`build_service`](crate::Controller::build_service), because a finished service hides the
    /// RBAC permissions that its layers need, and for [CRDs](Self::crd) that cannot be merged.
    #[doc(alias = "RBAC")]
    pub fn manifests(&self, install: &Install) -> Result<String, Error> {
        let inputs = self.manifest_inputs(install)?;
        match &install.olm {
            Some(version) => to_yaml(&[inputs.cluster_service_version(version)?]),
            None => to_yaml(&inputs.objects()?),
        }
    }

    /// Checks `install`, and collects what its manifests are generated from.
    pub(super) fn manifest_inputs<'a>(
        &'a self,
        install: &'a Install,
    ) -> Result<ManifestInputs<'a>, Error> {
        let name = install.name.as_deref().unwrap_or(&self.name);
        let settings = self.installed_settings(install)?;
        install.check(name, &settings)?;
        let needs = Needs::of(self, &settings, install.shards, &install.own_namespace)?;
        Ok(ManifestInputs {
            operator: self,
            install,
            name,
            crds: self.installed_crds(install, &settings)?,
            settings,
            needs,
        })
    }
}

impl ManifestInputs<'_> {
    /// Returns the objects of an installation without OLM, in the order in which to apply them.
    pub(super) fn objects(&self) -> Result<Vec<Value>, Error> {
        let own_namespace = &self.install.own_namespace;
        let mut objects = Vec::new();
        for crd in &self.crds {
            objects.push(json!(crd));
        }
        objects.push(json!({
            "apiVersion": "v1",
            "kind": "ServiceAccount",
            "metadata": self.metadata(self.name, Some(own_namespace)),
        }));
        for (namespace, rules) in self.needs.rules(own_namespace) {
            objects.extend(self.role_and_binding(namespace.as_deref(), &rules));
        }
        objects.push(self.workload()?);
        #[cfg(feature = "webhook")]
        objects.extend(self.webhook_objects()?);
        Ok(objects)
    }

    /// Returns a Role and a RoleBinding that grant `rules` to the operator's ServiceAccount in
    /// `namespace`. With no namespace, it returns a ClusterRole and a ClusterRoleBinding.
    pub(super) fn role_and_binding(&self, namespace: Option<&str>, rules: &Rules) -> [Value; 2] {
        let own_namespace = &self.install.own_namespace;
        // The prefix keeps this role from replacing the role of an installation in another
        // namespace, or one of Kubernetes' own roles, such as `view`.
        let name = format!("{own_namespace}:{}", self.name);
        let kind = match namespace {
            Some(_) => "Role",
            None => "ClusterRole",
        };
        let api_version = format!("{RBAC_GROUP}/v1");
        let metadata = self.metadata(&name, namespace);
        let role = json!({
            "apiVersion": api_version,
            "kind": kind,
            "metadata": metadata,
            "rules": rules.to_json(),
        });
        let binding = json!({
            "apiVersion": api_version,
            "kind": format!("{kind}Binding"),
            "metadata": metadata,
            "roleRef": {"apiGroup": RBAC_GROUP, "kind": kind, "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": self.name, "namespace": own_namespace}],
        });
        [role, binding]
    }

    /// Returns the `metadata` of a generated object, which is cluster-scoped if `namespace` is
    /// `None`.
    pub(super) fn metadata(&self, name: &str, namespace: Option<&str>) -> Value {
        let mut metadata = json!({"name": name, "labels": self.labels()});
        if let Some(namespace) = namespace {
            metadata["namespace"] = namespace.into();
        }
        metadata
    }

    /// Returns the labels of the generated objects, by which the workload also selects its pods.
    pub(super) fn labels(&self) -> Value {
        json!({"app.kubernetes.io/name": self.name})
    }
}

/// Serializes `documents` as one multi-document YAML text.
fn to_yaml(documents: &[impl Serialize]) -> Result<String, Error> {
    serde_saphyr::to_string_multiple(documents)
        .map_err(|error| Error::cannot(ErrorKind::Config, "write", "YAML", error))
}
