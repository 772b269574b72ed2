openapi: 3.1.0
info:
  title: Smolder's own routes
  version: "1"
  description: >
    The routes that `smolder serve` has beside E2B's. A sandbox's ID comes from E2B's `POST /sandboxes`.
    The objects are those that the `smolder` command prints with `--json`.
servers:
  - url: http://127.0.0.1:7480
security:
  - key: []
paths:
  /smolder/sandboxes/{id}/checkpoints:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: checkpoint
      summary: Stores the sandbox's files and processes. A checkpoint with no name is removed with its sandbox.
      requestBody:
        content:
          application/json:
            schema: {type: object, properties: {name: {type: string}}}
      responses:
        "201": {$ref: "#/components/responses/Checkpoint"}
        default: {$ref: "#/components/responses/Error"}
    get:
      operationId: log
      summary: Lists the checkpoints in the sandbox's tree, oldest first.
      responses:
        "200":
          description: The checkpoints.
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/LogEntry"}}
        default: {$ref: "#/components/responses/Error"}
  /smolder/sandboxes/{id}/bake:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: bake
      summary: Stores a checkpoint that is cleaned of temporary files, for other sandboxes to start from.
      requestBody: {$ref: "#/components/requestBodies/Name"}
      responses:
        "201": {$ref: "#/components/responses/Checkpoint"}
        default: {$ref: "#/components/responses/Error"}
  /smolder/sandboxes/{id}/rollback:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: rollback
      summary: Takes the sandbox back to a checkpoint, in place. Its open streams end.
      requestBody: {$ref: "#/components/requestBodies/Name"}
      responses:
        "204": {description: The restored sandbox runs.}
        default: {$ref: "#/components/responses/Error"}
  /smolder/sandboxes/{id}/diff:
    parameters: [{$ref: "#/components/parameters/id"}]
    get:
      operationId: diff
      summary: Lists the paths that the sandbox has added, changed and deleted. A sandbox in standby is not woken.
      parameters:
        - {name: path, in: query, description: Only the changes under these absolute paths., schema: {type: array, items: {type: string}}}
        - {name: since, in: query, description: The checkpoint to compare with in place of the image., schema: {type: string}}
        - {name: patch, in: query, description: Adds each path's patch., schema: {type: boolean}}
      responses:
        "200": {$ref: "#/components/responses/Changes"}
        default: {$ref: "#/components/responses/Error"}
  /smolder/sandboxes/{id}/undo:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: undo
      summary: Puts paths back as they are in the image, while the processes keep running.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [paths]
              properties:
                paths: {type: array, minItems: 1, items: {type: string}}
                to: {type: [string, "null"], description: The checkpoint to take the paths from in place of the image.}
      responses:
        "200": {$ref: "#/components/responses/Changes"}
        default: {$ref: "#/components/responses/Error"}
  /smolder/sandboxes/{id}/gates:
    parameters: [{$ref: "#/components/parameters/id"}]
    put:
      operationId: gate
      summary: Sets what the sandbox may do with a path and all that is beneath it.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Gate"}
      responses:
        "200":
          description: The gate, with the symbolic links in its path resolved.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Gate"}
        default: {$ref: "#/components/responses/Error"}
    get:
      operationId: gates
      summary: Lists the sandbox's gates.
      responses:
        "200":
          description: The gates.
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Gate"}}
        default: {$ref: "#/components/responses/Error"}
  /smolder/sandboxes/{id}/standby:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: standby
      summary: Puts the sandbox to sleep until its next request or timer.
      responses:
        "204": {description: The sandbox sleeps.}
        default: {$ref: "#/components/responses/Error"}
  /smolder/sandboxes/{id}/wake:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: wake
      summary: Wakes the sandbox from standby.
      requestBody:
        content:
          application/json:
            schema:
              type: object
              properties:
                hint: {type: boolean, description: Returns without waiting for the wake.}
      responses:
        "204": {description: "The sandbox is awake or, with `hint`, is waking."}
        default: {$ref: "#/components/responses/Error"}
  /smolder/checkpoints/{name}:
    delete:
      operationId: forget
      summary: Removes a checkpoint.
      parameters: [{name: name, in: path, required: true, schema: {type: string}}]
      responses:
        "204": {description: The checkpoint is removed.}
        default: {$ref: "#/components/responses/Error"}
components:
  securitySchemes:
    key: {type: apiKey, in: header, name: X-API-Key}
  parameters:
    id: {name: id, in: path, required: true, schema: {type: string}}
  requestBodies:
    Name:
      required: true
      content:
        application/json:
          schema: {type: object, required: [name], properties: {name: {type: string}}}
  responses:
    Checkpoint:
      description: The checkpoint, which is durable.
      content:
        application/json:
          schema:
            type: object
            required: [name, stop_micros, removed, removed_count, warnings]
            properties:
              name: {type: string}
              stop_micros: {type: integer, description: How long the processes were stopped.}
              removed: {type: array, items: {type: string}, description: The first of the paths that baking removed.}
              removed_count: {type: integer}
              warnings: {type: array, items: {type: string}}
    Changes:
      description: The changed paths. After an undo, each has only `path` and `change`.
      content:
        application/json:
          schema:
            type: array
            items:
              type: object
              required: [path, change]
              properties:
                path: {type: string}
                change: {type: string, examples: [added, changed, deleted]}
                type: {enum: [file, directory, symlink, special]}
                bytes: {type: [integer, "null"]}
                renamed_from: {type: string}
                renamed_to: {type: string}
                patch: {type: string}
    Error:
      description: The reason for a failure.
      content:
        application/json:
          schema:
            type: object
            required: [code, message]
            properties:
              code: {type: integer, description: The HTTP status.}
              message: {type: string}
  schemas:
    LogEntry:
      type: object
      required: [name, parent, bytes, created_unix_millis, sandbox, image, baked, current]
      properties:
        name: {type: string}
        parent: {type: [string, "null"], description: The nearest ancestor that still exists.}
        bytes: {type: integer, description: The disk space that the checkpoint adds to the older ones.}
        created_unix_millis: {type: integer}
        sandbox: {type: string}
        image: {type: string}
        baked: {type: boolean}
        current: {type: boolean, description: "Whether the sandbox last made this checkpoint, was rolled back to it, or started from it."}
    Gate:
      type: object
      required: [path, access]
      properties:
        path: {type: string}
        access: {enum: [allow, ro, deny]}
