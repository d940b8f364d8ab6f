//! Real service accounts, with rights that come and go.

use k8s_openapi::api::{
    authentication::v1::TokenRequest, core::v1::ServiceAccount, rbac::v1::RoleBinding,
};
use kube::{Api, Client};
use lapstrake::testkit::ControlPlane;

use super::*;

pub(crate) struct Account {
    home: &'static World,
    pub(crate) token: String,
}

impl Account {
    /// An account with no rights.
    pub(crate) async fn new(home: &'static World) -> Self {
        home.post(ServiceAccount {
            metadata: named("operator"),
            ..Default::default()
        })
        .await;
        let accounts = Api::<ServiceAccount>::default_namespaced(home.admin());
        let granted = accounts
            .create_token_request("operator", &Default::default(), &TokenRequest::default())
            .await;
        Self {
            home,
            token: json!(granted.unwrap())["status"]["token"]
                .as_str()
                .unwrap()
                .to_owned(),
        }
    }

    /// Its client, which goes through the traffic of its home.
    pub(crate) async fn client(&self) -> Client {
        let mut config = ControlPlane::shared()
            .await
            .unwrap()
            .config()
            .await
            .unwrap();
        config.auth_info.token = Some(self.token.clone().into());
        config.default_namespace = self.home.namespace().into();
        self.home
            .traffic()
            .wrap(lapstrake::client_for(config).unwrap())
    }

    /// Grants `verbs` on `resource` and its status, in the namespace of `world`.
    pub(crate) async fn grant(&self, world: &World, resource: &str, verbs: &[&str]) {
        let object = |kind: &str| json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind, "metadata": {"name": resource}});
        let (mut role, mut binding) = (object("Role"), object("RoleBinding"));
        role["rules"] = json!([{"apiGroups": ["*"], "resources": [resource, format!("{resource}/status")], "verbs": verbs}]);
        binding["roleRef"] =
            json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": resource});
        binding["subjects"] = json!([{"kind": "ServiceAccount", "name": "operator", "namespace": self.home.namespace()}]);
        world.apply(&role).await.unwrap();
        world.apply(&binding).await.unwrap();
        self.until_allowed(world, resource, verbs[0], true).await;
    }

    pub(crate) async fn revoke(&self, world: &World, resource: &str) {
        world.delete::<RoleBinding>(resource).await;
        self.until_allowed(world, resource, "list", false).await;
    }

    /// The authorizer has a cache of its own.
    async fn until_allowed(&self, world: &World, resource: &str, verb: &str, wanted: bool) {
        let review = json!({"spec": {
            "user": format!("system:serviceaccount:{}:operator", self.home.namespace()),
            "resourceAttributes": {"namespace": world.namespace(), "resource": resource, "verb": verb},
        }});
        let check = || async {
            let review: k8s_openapi::api::authorization::v1::SubjectAccessReview =
                serde_json::from_value(review.clone()).unwrap();
            let answer = Api::all(world.admin())
                .create(&Default::default(), &review)
                .await
                .unwrap();
            (json!(answer)["status"]["allowed"] == wanted)
                .then_some(())
                .ok_or("not yet")
        };
        eventually("rights to change", check).await.unwrap();
    }
}
