//! The three propagation policies, with the real garbage collector.

use kube::{Api, api::DeleteParams};

use super::{remote::placed, *};

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn the_policy_that_a_primary_is_deleted_with_is_respected() {
    let plane = ControlPlane::start(&[]).await.unwrap();
    World::on(&plane).await;
    plane
        .start_controller_manager(&["garbage-collector-controller"], &[])
        .unwrap();
    for (policy, while_down) in ["background", "foreground", "orphan"]
        .into_iter()
        .flat_map(|policy| [(policy, false), (policy, true)])
    {
        for with_external in [true, false] {
            let (home, away, shop) = (
                World::bare(&plane).await,
                World::bare(&plane).await,
                Shop::new(true),
            );
            let mut flow = if with_external {
                shop.flow()
            } else {
                Flow::new()
            };
            flow.apply("collected", (), copy("collected"));
            let untyped = |_: &Foo, ()| vec![typed::<DynamicObject>(json!(config_map("item", "")))];
            flow.apply("items", (), untyped)
                .of_kind(&Kind::of::<ConfigMap>());
            flow.apply("ordered", (), copy("ordered")).delete_in_order();
            if !with_external {
                flow.apply("far", (), placed(away))
                    .in_namespaces([away.namespace()]);
            }
            let running = home.flow(flow.clone());
            home.create_ready("a").await;
            let objects = async || {
                [
                    home.names::<ConfigMap>().await,
                    away.names::<ConfigMap>().await,
                    shop.contents(),
                ]
                .concat()
            };
            let before = objects().await;
            assert_eq!(before.len(), 5);

            if while_down {
                running.stop().await;
            }
            let params = match policy {
                "orphan" => DeleteParams::orphan(),
                "foreground" => DeleteParams::foreground(),
                _ => DeleteParams::background(),
            };
            Api::<Foo>::default_namespaced(home.admin())
                .delete("a", &params)
                .await
                .unwrap();
            if while_down {
                match policy {
                    "orphan" => drop(
                        home.wait_for("a", |object: &Foo| object.finalizers() == [FINALIZER])
                            .await
                            .unwrap(),
                    ),
                    "foreground" => home.wait_gone::<ConfigMap>("collected").await.unwrap(),
                    _ => {}
                }
                home.flow(flow.clone());
            }
            home.wait_gone::<Foo>("a").await.unwrap();

            if policy != "orphan" {
                let is_clean = || async {
                    Some(objects().await)
                        .filter(|left| !left.is_empty())
                        .map_or(Ok(()), Err)
                };
                eventually("everything to go", is_clean).await.unwrap();
                assert!(
                    !home
                        .deletes()
                        .iter()
                        .any(|name| name == "collected" || name == "item")
                );
                let far = home
                    .traffic()
                    .requests()
                    .into_iter()
                    .find(|request| request.verb == "delete" && request.name == "far");
                let used = far.map(|far| {
                    far.body["propagationPolicy"]
                        .as_str()
                        .unwrap()
                        .to_lowercase()
                });
                // The collector may be done with the primary, and have dropped its mark, before we look.
                assert!(
                    with_external
                        || used.as_deref() == Some("background")
                        || used.as_deref() == Some(policy)
                );
            } else {
                assert_eq!(
                    (objects().await, home.deletes().len()),
                    (before.clone(), 0),
                    "{while_down} {with_external}"
                );
                // A new primary of the same name takes over all that was orphaned.
                home.create_ready("a").await;
                assert_eq!(objects().await, before);
            }
            home.stop_all();
        }
    }
}
