//! Each source of credentials, against the real server. A small server on loopback stands in for Amazon's services that hand out a role's key.

use std::net::SocketAddr;

use smolder_test_s3::SECRET;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use super::server::{Server, open};

/// Starts a server that gives `key` as a role's key. A container must send the token `secret-of-the-pod` for it.
async fn serve_role(key: &'static str) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        loop {
            let mut client = BufReader::new(listener.accept().await.unwrap().0);
            let mut head = String::new();
            while client.read_line(&mut head).await.unwrap() > 2 {}
            let body = match head.split(' ').nth(1).unwrap() {
                "/latest/api/token" => "token".into(),
                "/latest/meta-data/iam/security-credentials/" => "role".into(),
                "/container" if !head.contains("secret-of-the-pod") => String::new(),
                _ => format!(
                    r#"{{"AccessKeyId": "{key}", "SecretAccessKey": "{key}", "Token": "", "Expiration": "2999-01-01T00:00:00Z"}}"#
                ),
            };
            let reply = format!("HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{body}");
            client.write_all(reply.as_bytes()).await.unwrap();
        }
    });
    address
}

#[tokio::test]
async fn the_server_gets_the_key_of_a_process_a_container_and_an_instance() {
    let server = Server::start();
    for key in [SECRET, "a-wrong-key"] {
        let output = format!(r#"{{"Version": 1, "AccessKeyId": "{key}", "SecretAccessKey": "{key}"}}"#);
        let profile =
            server.write_file("config", &format!("[default]\r\ncredential_process = echo '{output}'\r\n"));
        let token = server.write_file("token", "secret-of-the-pod");
        let role = format!("http://{}", serve_role(key).await);
        let container = format!("{role}/container");
        // A fault in the other sources must not send the client to the real address of the instance's service.
        let no_instance = ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://127.0.0.1:1");
        for env in [
            &[no_instance, ("AWS_CONFIG_FILE", &profile)][..],
            &[
                no_instance,
                ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &container),
                ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", &token),
            ],
            &[("AWS_EC2_METADATA_SERVICE_ENDPOINT", &format!("{role}/"))],
        ] {
            let listed = open(&server.config(), env, "tenant").list().await;
            let refusal = listed.err().map(|error| error.to_string());
            assert_eq!(
                refusal.as_ref().map(|text| text.contains("403")),
                (key != SECRET).then_some(true),
                "{env:?}: {refusal:?}"
            );
        }
    }
}
