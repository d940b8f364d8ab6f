//! A role and its database, as one external resource.
//!
//! The role is created in one transaction with a comment that holds the node's key, and is found by that alone. So a
//! role of the same name that someone else made is never taken over or dropped. `CREATE DATABASE` cannot be in a
//! transaction, so a role without its database simply differs from its spec, and `update` makes the database.

use lapstrake::{
    Result,
    layers::{
        retry::permanent,
        workflow::{External, Found},
    },
};
use postgres_protocol::{
    escape::{escape_identifier, escape_literal},
    password::scram_sha_256,
};
use sha2::{Digest, Sha256};
use tokio_postgres::{Client, Config, NoTls, config::Host};

/// Joins each role that has our comment, `lapstrake KEY SEAL`, to its database. That has the key in a comment too,
/// unless it has only just been created.
const TENANTS: &str = "
    SELECT * FROM (
        SELECT r.oid::text AS id, rolname::text, rolpassword, rolcanlogin, rolconnlimit, datname::text,
            split_part(description, ' ', 2) AS key, split_part(description, ' ', 3) AS seal,
            mark IS NOT NULL AND datdba = r.oid AND NOT has_database_privilege('public', d.oid, 'CONNECT') AS is_sound
        FROM pg_authid r
        JOIN pg_shdescription ON objoid = r.oid AND classoid = 'pg_authid'::regclass AND description LIKE 'lapstrake %'
        LEFT JOIN (SELECT *, shobj_description(oid, 'pg_database') AS mark FROM pg_database) d
            ON mark = 'lapstrake ' || split_part(description, ' ', 2) OR mark IS NULL AND datname = rolname AND datdba = r.oid
    ) tenants WHERE key = $1 OR id = $2 ORDER BY is_sound DESC LIMIT 1";

pub(crate) struct Server(Config);

/// What a role and its database should be.
pub(crate) struct Tenant {
    name: String,
    password: String,
    /// -1 is none.
    connection_limit: i32,
}

/// What they are.
pub(crate) struct Live {
    key: String,
    role: String,
    database: Option<String>,
    verifier: String,
    seal: String,
    can_log_in: bool,
    connection_limit: i32,
    /// Whether the database has our comment, the right owner, and no way in for others.
    is_sound: bool,
}

impl Tenant {
    pub(crate) fn new(name: &str, password: String, connection_limit: Option<u16>) -> Result<Self> {
        // The server would cut a longer name short, and so make it another's.
        if name.is_empty() || name.len() > 63 || name.contains('\0') {
            return Err(permanent("spec.name must have 1 to 63 bytes, and no NUL").into());
        }
        Ok(Self { name: name.into(), password, connection_limit: connection_limit.map_or(-1, i32::from) })
    }

    /// Sets all of the role but its name. The password itself is not sent, so it cannot reach the server's log.
    fn settings(&self, key: &str) -> String {
        let (role, verifier) = (escape_identifier(&self.name), scram_sha_256(self.password.as_bytes()));
        let comment = escape_literal(&format!("lapstrake {key} {}", seal(&self.password, &verifier)));
        let (limit, verifier) = (self.connection_limit, escape_literal(&verifier));
        format!(
            "ALTER ROLE {role} LOGIN CONNECTION LIMIT {limit} PASSWORD {verifier}; COMMENT ON ROLE {role} IS {comment}"
        )
    }
}

/// Shows whether a stored verifier is still the one that we made of a password. Only a superuser can read its salt.
fn seal(password: &str, verifier: &str) -> String {
    hex::encode(Sha256::new().chain_update(verifier).chain_update(password).finalize())
}

impl PartialEq<Tenant> for Live {
    fn eq(&self, tenant: &Tenant) -> bool {
        self.role == tenant.name
            && self.database.as_ref() == Some(&tenant.name)
            && self.seal == seal(&tenant.password, &self.verifier)
            && self.connection_limit == tenant.connection_limit
            && self.can_log_in
            && self.is_sound
    }
}

impl Server {
    pub(crate) fn new(url: &str) -> Result<Self> {
        Ok(Self(url.parse()?))
    }

    pub(crate) fn address(&self) -> (String, u16) {
        let host = match self.0.get_hosts().first() {
            Some(Host::Tcp(host)) => host,
            _ => "localhost",
        };
        (host.into(), self.0.get_ports().first().copied().unwrap_or(5432))
    }

    async fn connect(&self) -> Result<Client> {
        let (client, connection) = self.0.connect(NoTls).await?;
        // It ends when the client is dropped, and the client reports its errors.
        tokio::spawn(connection);
        Ok(client)
    }
}

async fn find(client: &Client, key: Option<&str>, id: Option<&str>) -> Result<Option<Found<Live>>> {
    let Some(row) = client.query_opt(TENANTS, &[&key, &id]).await? else { return Ok(None) };
    let live = Live {
        key: row.try_get("key")?,
        role: row.try_get("rolname")?,
        database: row.try_get("datname")?,
        verifier: row.try_get::<_, Option<_>>("rolpassword")?.unwrap_or_default(),
        seal: row.try_get("seal")?,
        can_log_in: row.try_get("rolcanlogin")?,
        connection_limit: row.try_get("rolconnlimit")?,
        is_sound: row.try_get("is_sound")?,
    };
    Ok(Some(Found::new(row.try_get::<_, String>("id")?, live)))
}

impl External for Server {
    type Spec = Tenant;
    type Live = Live;

    async fn fetch(&self, key: &str, _: Option<&str>) -> Result<Option<Found<Live>>> {
        find(&self.connect().await?, Some(key), None).await
    }

    async fn create(&self, key: &str, tenant: &Tenant) -> Result<String> {
        let client = self.connect().await?;
        // Statements that are sent together run in one transaction.
        client
            .batch_execute(&format!("CREATE ROLE {}; {}", escape_identifier(&tenant.name), tenant.settings(key)))
            .await?;
        Ok(find(&client, Some(key), None).await?.ok_or("the role has gone again")?.id)
    }

    async fn update(&self, id: &str, tenant: &Tenant) -> Result<()> {
        let (client, name) = (self.connect().await?, escape_identifier(&tenant.name));
        let live = find(&client, None, Some(id)).await?.ok_or("the role has gone")?.live;
        let rename = |what: &str, from: &String| format!("ALTER {what} {} RENAME TO {name}", escape_identifier(from));
        let statements = [
            (live.role != tenant.name).then(|| rename("ROLE", &live.role)),
            Some(tenant.settings(&live.key)),
            match &live.database {
                None => Some(format!("CREATE DATABASE {name} OWNER {name}")),
                Some(database) => (*database != tenant.name).then(|| rename("DATABASE", database)),
            },
            Some(format!(
                "COMMENT ON DATABASE {name} IS {}; ALTER DATABASE {name} OWNER TO {name}; REVOKE ALL ON DATABASE {name} FROM PUBLIC",
                escape_literal(&format!("lapstrake {}", live.key))
            )),
        ];
        for statement in statements.iter().flatten() {
            client.batch_execute(statement).await?;
        }
        Ok(())
    }

    async fn delete(&self, id: &str) -> Result<()> {
        let client = self.connect().await?;
        let Some(Found { live, .. }) = find(&client, None, Some(id)).await? else { return Ok(()) };
        if let Some(database) = &live.database {
            client.batch_execute(&format!("DROP DATABASE {} WITH (FORCE)", escape_identifier(database))).await?;
        }
        Ok(client.batch_execute(&format!("DROP ROLE {}", escape_identifier(&live.role))).await?)
    }
}
