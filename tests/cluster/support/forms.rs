//! Every way to write one number to an object that exists.

use lapstrake::{AsObject, write::WriteCall};

use super::*;

pub(crate) const MODES: [Mode; 4] = [
    Mode::MatchAndFilter,
    Mode::OptimisticLock,
    Mode::CacheOnly,
    Mode::Force,
];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Form {
    pub(crate) verb: &'static str,
    pub(crate) status: bool,
}

pub(crate) const FORMS: [Form; 8] = [
    Form {
        verb: "apply",
        status: false,
    },
    Form {
        verb: "update",
        status: false,
    },
    Form {
        verb: "patch",
        status: false,
    },
    Form {
        verb: "merge_patch",
        status: false,
    },
    Form {
        verb: "apply",
        status: true,
    },
    Form {
        verb: "update",
        status: true,
    },
    Form {
        verb: "patch",
        status: true,
    },
    Form {
        verb: "merge_patch",
        status: true,
    },
];

impl Form {
    /// Where a Foo or a Deployment has a number.
    fn path<K: Object>(self) -> [&'static str; 2] {
        [
            if self.status { "status" } else { "spec" },
            if K::kind(&()) == "Foo" {
                "count"
            } else {
                "replicas"
            },
        ]
    }

    pub(crate) fn number_in<K: Object>(self, object: &impl AsObject<K>) -> Option<u64> {
        let [half, field] = self.path::<K>();
        json!(object.as_object())[half][field].as_u64()
    }

    pub(crate) fn write<K: Object>(
        self,
        cx: &Context,
        object: &Arc<K>,
        number: u64,
        mode: Mode,
    ) -> WriteCall<K> {
        let [half, field] = self.path::<K>();
        let part = json!({half: {field: number}});
        let with_number = move |object: &K| -> K {
            let mut object = json!(object);
            object[half][field] = number.into();
            serde_json::from_value(object).unwrap()
        };
        let call = match self.verb {
            "apply" if self.status => cx.apply_status(object, &part[half]),
            "apply" => {
                let mut partial =
                    json!({"metadata": {"name": object.name_any()}, "spec": {field: number}});
                if field == "replicas" {
                    partial["spec"] = json!(with_number(object))["spec"].take();
                }
                let mut partial: K = serde_json::from_value(partial).unwrap();
                partial.meta_mut().resource_version = object
                    .resource_version()
                    .filter(|_| mode == Mode::OptimisticLock);
                cx.apply(partial)
            }
            "update" => cx.update(with_number(object)),
            "patch" => cx.patch(object, move |object| *object = with_number(object)),
            _ => cx.merge_patch(object, part),
        };
        if self.status { call.status() } else { call }.mode(mode)
    }
}
