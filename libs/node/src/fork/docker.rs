//! Clones a container that Docker created, through Docker's API.

use std::io;
use std::path::PathBuf;

use http_body_util::BodyExt;
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::UnixStream;

use crate::error::{Context, Error, Result};

/// The oldest version of the API in which a container can be created on several networks.
const API: &str = "/v1.44";

/// The request that creates a clone of one container.
pub(super) struct Source {
    request: Value,
}

impl Source {
    /// Describes the container `id`, without what only one container can have: its hostname, its addresses, its published
    /// ports, its names on networks, and its place in a Compose project.
    pub async fn inspect(id: &str) -> Result<Self> {
        let mut container = call(Method::GET, &format!("/containers/{id}/json"), None).await?;
        let mut request = container["Config"].take();
        for field in ["Hostname", "MacAddress"] {
            request[field] = Value::Null;
        }
        // The image's name may stand for another image by now.
        request["Image"] = container["Image"].take();
        if let Some(labels) = request["Labels"].as_object_mut() {
            labels.retain(|key, _| !key.starts_with("com.docker.compose."));
        }
        let networks = container["NetworkSettings"]["Networks"].as_object().into_iter().flatten();
        request["NetworkingConfig"]["EndpointsConfig"] =
            networks.map(|(name, _)| (name.clone(), json!({}))).collect();

        let mut host = container["HostConfig"].take();
        host["PortBindings"] = Value::Null;
        host["ContainerIDFile"] = Value::Null;
        share_volumes(&mut host, &container["Mounts"]);
        request["HostConfig"] = host;
        Ok(Self { request })
    }

    pub fn annotations_mut(&mut self) -> &mut Value {
        &mut self.request["HostConfig"]["Annotations"]
    }

    /// Creates and starts a clone, and returns its ID.
    pub async fn start_clone(&self, name: &str) -> Result<String> {
        let query = form_urlencoded::Serializer::new(String::new()).append_pair("name", name).finish();
        let created = call(Method::POST, &format!("/containers/create?{query}"), Some(&self.request)).await?;
        let id =
            created["Id"].as_str().ok_or_else(|| Error::Program("Docker has made no container".into()))?;
        if let Err(error) = call(Method::POST, &format!("/containers/{id}/start"), None).await {
            let _ = call(Method::DELETE, &format!("/containers/{id}?force=true"), None).await;
            return Err(error);
        }
        Ok(id.into())
    }
}

/// Has the clone mount its source's volumes by name. It would otherwise get an empty one for each anonymous volume.
fn share_volumes(host: &mut Value, mounts: &Value) {
    for volume in mounts.as_array().into_iter().flatten().filter(|mount| mount["Type"] == "volume") {
        let target = volume["Destination"].as_str().unwrap_or_default();
        let is_bound = |bind: &Value| bind.as_str().and_then(|bind| bind.split(':').nth(1)) == Some(target);
        if host["Binds"].as_array().is_some_and(|binds| binds.iter().any(is_bound)) {
            continue;
        }
        let mut listed = host["Mounts"].as_array().cloned().unwrap_or_default();
        match listed.iter_mut().find(|mount| mount["Target"] == target) {
            Some(mount) => mount["Source"] = volume["Name"].clone(),
            None => listed.push(json!({"Type": "volume", "Source": volume["Name"], "Target": target, "ReadOnly": volume["RW"] == false})),
        }
        host["Mounts"] = listed.into();
    }
}

/// Makes one call to the Docker daemon of this host, and returns the body of the response.
async fn call(method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
    let host = std::env::var("DOCKER_HOST").unwrap_or_default();
    let socket = PathBuf::from(host.strip_prefix("unix://").unwrap_or("/var/run/docker.sock"));
    let exchange = async {
        let stream = TokioIo::new(UnixStream::connect(&socket).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        tokio::spawn(connection);
        let request = Request::builder().method(method).uri(format!("{API}{path}"));
        let request = request.header("host", "docker").header("content-type", "application/json");
        let response =
            sender.send_request(request.body(body.map(Value::to_string).unwrap_or_default())?).await?;
        Ok::<_, Box<dyn std::error::Error + Send + Sync>>((
            response.status(),
            response.collect().await?.to_bytes(),
        ))
    };
    let (status, body) = exchange
        .await
        .map_err(io::Error::other)
        .context(format_args!("cannot call Docker at {}", socket.display()))?;
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    if !status.is_success() {
        return Err(Error::Program(format!(
            "Docker: {}",
            body["message"].as_str().unwrap_or(status.as_str())
        )));
    }
    Ok(body)
}
