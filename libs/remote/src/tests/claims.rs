//! Nodes that compete for the claim to one name.

use futures_util::future::try_join_all;

use super::seeded;
use super::server::{Fault, Server};
use crate::{Claims, Owner, SavedState};

const NAME: &str = "team/agent";

fn owner(number: usize) -> Owner {
    Owner { token: number.to_string(), node: format!("node{number}"), pod: "agent".into() }
}

#[tokio::test]
async fn exactly_one_of_many_nodes_gets_a_claim_even_if_a_reply_is_lost() {
    let (server, mut random) = (Server::start(), seeded());
    let claims = Claims(server.repository("t", Some(1)));
    let owners: Vec<_> = (0..8).map(owner).collect();
    for round in 0..10 {
        server.plan(Some((Fault::Truncate, random.usize(1..17))));
        let seen = try_join_all(owners.iter().map(|owner| claims.take(NAME, owner))).await.unwrap();
        let winners: Vec<_> =
            owners.iter().zip(&seen).filter(|(owner, claim)| claim.is_owned_by(&owner.token)).collect();
        let [(winner, claim)] = winners[..] else { panic!("{winners:?}") };
        assert_eq!(claim.state.as_ref().map_or(0, |state| state.unix_millis), round);

        let state = SavedState { id: "id".into(), unix_millis: round + 1 };
        assert!(claims.set_state(NAME, &winner.token, Some(&state)).await.unwrap());
        claims.release(NAME, &winner.token).await.unwrap();
    }
}

#[tokio::test]
async fn a_node_whose_claim_was_taken_away_can_change_nothing() {
    let server = Server::start();
    let claims = Claims(server.repository("t", None));
    let [old, new] = [1, 2].map(owner);
    claims.take(NAME, &old).await.unwrap();
    claims.release(NAME, &old.token).await.unwrap();
    let taken = claims.take(NAME, &new).await.unwrap();

    let stale = SavedState { id: "stale".into(), unix_millis: 1 };
    assert!(!claims.set_state(NAME, &old.token, Some(&stale)).await.unwrap());
    claims.release(NAME, &old.token).await.unwrap();
    assert_eq!(claims.list().await.unwrap(), [taken]);
}
